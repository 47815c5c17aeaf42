"""A run executes only its own copy of the code, and only if its user trusts it."""

import json
import re
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rankwise import api
from rankwise.core import files, user_code
from rankwise.model.measured import MeasuredModel, TrialResult
from rankwise.own_code import trust
from rankwise.own_code.kept import runnable_config, sign_code
from rankwise.store.run import RunFolder
from rankwise.sweep import start
from rankwise.train import validation
from rankwise.train.job import TrainRequest
from rankwise.train.trial.launch import Trials
from tests.custom.models import copy_of, write_hf_config
from tests.custom.test_sources import write_files
from tests.tiny import SETTINGS, metrics, snapshot

FILES = {"my.py": "from util import VALUE\ndef f(): return VALUE\ndef g(): pass\n", "util.py": "VALUE = 1\n"}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_files(tmp_path / "project", FILES)


@pytest.fixture
def tried(monkeypatch):
    """Lists what each check has executed. To save seconds, a check calls the loss in place of trying out a model."""
    results = []

    def try_out(trials, config, code, *_):
        with copy_of(config, code) as copied:
            results.append(user_code.load(copied.train.loss or "os:getpid")())
        return TrialResult("", MeasuredModel(arch="Model", vocab=config.model.vocab, context=config.data.seq_len))

    monkeypatch.setattr(Trials, "try_out", try_out)
    return results


@pytest.fixture
def submit(tokens, tried, project):
    """Checks and writes a run, as a submission does."""

    def submit(out="run", overrides=None, recipe=None, **options):
        run = RunFolder(project.parent / out)
        if not run.is_training_run() and recipe is None:
            overrides = {"data.path": tokens, "train.loss": "project/my.py:f"} | (overrides or {})
        validated = validation.check_request(run, TrainRequest(run.path, recipe, overrides or {}, 1, **options))
        run.path.mkdir(exist_ok=True)
        validated.write()
        return run

    return submit


def take_step(run):
    files.append_jsonl(run.metrics_file, {"step": 1})
    return run


def become_somebody_else(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other-home"))


def test_the_originals_do_not_matter_after_submission(submit, project, tried, tmp_path):
    run = take_step(submit())
    assert f'loss = "{project}/my.py:f"' in run.config_file.read_text()
    (project / "util.py").write_text("VALUE = 2")
    submit()
    submit("new", recipe=run.config_file)
    shutil.rmtree(project)
    submit(overrides={"train.loss": "project/my.py:f"})
    moved = RunFolder(run.path.rename(tmp_path / "moved"))
    submit("moved")
    assert tried == [1] * 5
    assert runnable_config(moved, trust_code=False).train.loss == f"{moved.code}/loss/my.py:f"


def test_what_was_checked_is_kept(submit, project, monkeypatch):
    check = validation.try_out

    def edit_meanwhile(*arguments, **options):
        (project / "util.py").write_text("VALUE = 2")
        return check(*arguments, **options)

    monkeypatch.setattr(validation, "try_out", edit_meanwhile)
    assert (submit().code / "loss/util.py").read_text() == "VALUE = 1\n"


def test_changed_code_is_refused_once_the_run_has_taken_a_step(submit, project, tried, tmp_path):
    submit()
    (project / "util.py").write_text("VALUE = 2\n")
    run = take_step(submit(overrides={"train.loss": "project/my.py:f"}))
    elsewhere = shutil.copytree(project, tmp_path / "elsewhere")
    (elsewhere / "my.py").rename(elsewhere / "renamed.py")
    submit(overrides={"train.loss": "elsewhere/renamed.py:f"})
    assert tried == [1, 2, 2]

    before = snapshot(run.path)
    with pytest.raises(api.UserError, match=r"my.py:g\. Go back"):
        submit(overrides={"train.loss": "project/my.py:g"})
    (project / "util.py").write_text("VALUE = 3\n")
    with pytest.raises(api.UserError, match=r"(?s)util.py\n@@.*\n-VALUE = 2\n\+VALUE = 3\n.*give another --out"):
        submit(overrides={"train.loss": "project/my.py:f"})
    assert (snapshot(run.path), tried) == (before, [1, 2, 2])


@pytest.mark.parametrize(("name", "said"), [("util.py", "changed"), ("torch.py", "added")])
def test_a_damaged_copy_is_refused_and_can_be_restored(name, said, submit, tried):
    run = take_step(submit())
    (run.code / "loss" / name).write_text("VALUE = 2")
    with pytest.raises(api.UserError, match=f"{name} was {said}"):
        submit(trust_code=True)
    submit(overrides={"train.loss": "project/my.py:f"})
    submit()
    assert tried == [1, 1, 1]


def test_a_folder_of_the_users_is_not_overwritten(submit, tmp_path):
    write_files(tmp_path / "run", {"code/thesis.py": "precious"})
    with pytest.raises(api.UserError, match="code, which exists already"):
        submit()
    assert (tmp_path / "run/code/thesis.py").read_text() == "precious"


def test_three_folders_may_have_modules_of_one_name(submit, tmp_path):
    specs = {}
    for value, key in enumerate(["model.code", "optim.code", "train.loss"]):
        specs[key] = f"{write_files(tmp_path / key, FILES | {'util.py': f'VALUE = {value}'})}/my.py:f"
    settings = runnable_config(submit(overrides=specs), trust_code=False).flat()
    assert [user_code.load(settings[key])() for key in specs] == [0, 1, 2]

    shared = runnable_config(submit("shared", dict.fromkeys(specs, "project/my.py:f")), trust_code=False)
    assert user_code.load(shared.model.code) is user_code.load(shared.train.loss)


def test_the_config_of_a_transformers_model_is_kept_and_needs_no_trust(submit, tmp_path, monkeypatch):
    folder = tmp_path / "gpt2"
    write_hf_config(folder, "gpt2")
    content = (folder / "config.json").read_text()
    run = take_step(submit(overrides={"model.hf_config": folder, "train.loss": None}))
    (folder / "config.json").write_text(json.dumps(json.loads(content) | {"n_layer": 7}))
    with pytest.raises(api.UserError, match=r"The files of model\.hf_config differ"):
        submit(overrides={"model.hf_config": folder})
    shutil.rmtree(folder)
    become_somebody_else(monkeypatch, tmp_path)
    submit()
    assert runnable_config(run, trust_code=False).model.hf_config == str(run.code / "hf_config")
    assert (run.code / "hf_config/config.json").read_text() == content


@pytest.mark.parametrize("spec", ["project/my.py:f", "os:getpid"])
def test_a_received_run_needs_trust_once(spec, submit, tried, tmp_path, monkeypatch):
    run = submit(overrides={"train.loss": spec})
    senders_home = trust.key_file().parent.parent
    become_somebody_else(monkeypatch, tmp_path)
    (tmp_path / "link.toml").symlink_to(run.config_file)
    for use in (
        submit,
        lambda: submit("new", recipe=run.config_file),
        lambda: submit("new", recipe="link.toml"),
        lambda: api.sweep(run.config_file, grid={"train.seed": [1, 2]}, out="sweep"),
        lambda: runnable_config(run, trust_code=False),
    ):
        with pytest.raises(api.UserError, match=r"has Python code .* add --trust-code"):
            use()
    assert len(tried) == 1

    runnable_config(run, trust_code=False, signatures=[sign_code(run.manifest())])
    submit(trust_code=True)
    submit()
    assert trust.key_file().stat().st_mode & 0o077 == 0
    monkeypatch.setenv("XDG_STATE_HOME", str(senders_home))
    submit()


@pytest.mark.parametrize("edited", [["config.toml"], ["config.toml", "run.json"]])
@pytest.mark.parametrize(("old", "new"), [("os:getpid", "os:getppid"), ("harmless", "other")])
def test_a_run_that_comes_back_with_other_specs_or_arguments_needs_trust(edited, old, new, submit, tried):
    run = submit(overrides={"train.loss": None, "optim.code": "os:getpid", "optim.args.word": "harmless"})
    for name in edited:
        (run.path / name).write_text((run.path / name).read_text().replace(old, new))
    with pytest.raises(api.UserError, match="--trust-code"):
        submit()
    assert len(tried) == 1


def test_a_node_without_the_home_runs_the_job_and_leaves_the_signature(submit, tmp_path, monkeypatch):
    run = submit()
    script = api.submit_training(out=run.path, queueing=api.Queueing("snellius-h100", dry_run=True)).script
    assert "--trust-code" in script
    with monkeypatch.context() as node:
        node.setenv("XDG_STATE_HOME", str(run.config_file / "not-a-folder"))
        submit(trust_code=True)
    submit()


def test_all_trials_of_a_sweep_have_the_same_code(tokens, project, tried, tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(start, "run_trials", lambda _, trials, *__: started.append(trials))

    def sweep(spec, seeds, overrides=None, **options):
        grid = {"train.loss": [None, spec], "train.seed": seeds}
        api.sweep("tiny", {"data.path": tokens} | (overrides or {}), grid=grid, out="sweep", **options)
        return {run.path.name: run for run in started[-1]}

    sweep("project/my.py:f", [1])
    (project / "util.py").write_text("VALUE = 2\n")
    take_step(sweep("project/my.py:f", [1])["loss-my.f_seed-1"])
    elsewhere = shutil.copytree(project, tmp_path / "elsewhere")
    assert set(sweep("elsewhere/my.py:f", [1])) == {"loss-builtin_seed-1", "loss-my.f_seed-1"}

    (project / "util.py").write_text("VALUE = 3\n")
    with pytest.raises(api.UserError, match=r"\+VALUE = 3") as refusal:
        sweep("project/my.py:f", [2])
    own_copy = re.search(r"give (\S+) in place of", str(refusal.value))[1]
    assert "loss-my.f_seed-2" in sweep(own_copy, [2])

    shutil.rmtree(project)
    shutil.rmtree(elsewhere)
    sweep("project/my.py:f", [3])
    become_somebody_else(monkeypatch, tmp_path)
    with pytest.raises(api.UserError, match="--trust-code"):
        sweep("project/my.py:f", [4])
    sweep("project/my.py:f", [4], trust_code=True)
    assert tried[0] == 1
    assert set(tried[1:]) == {2}


def test_a_sweep_takes_a_new_model_but_no_new_argument_for_an_old_one(tokens, project, tried, monkeypatch):
    monkeypatch.setattr(start, "run_trials", lambda *_: None)

    def sweep(seeds, models, **arguments):
        overrides = {"data.path": tokens, "model.args": arguments}
        api.sweep("tiny", overrides, grid={"train.seed": seeds, "model.code": models}, out="sweep")

    sweep([1], [None])
    sweep([2], [None, "project/my.py:f"], depth=2)
    sweep([3], [None])
    sweep([3], ["project/my.py:f"], depth=2)
    with pytest.raises(api.UserError, match=r"other trials have model\.args\.depth=2, not None"):
        sweep([4], ["project/my.py:f"])
    with pytest.raises(api.UserError, match=r"other trials have model\.args\.gate=None, not True"):
        sweep([4], ["project/my.py:f"], depth=2, gate=True)


@pytest.mark.slow
def test_a_real_job_runs_the_copy_and_other_commands_never_do(tokens, tmp_path, monkeypatch):
    loss = tmp_path / "project/my_loss.py"
    mark = tmp_path / "mark"
    override = api.new("loss", loss)
    failure = "    if os.environ.get('RANK') and next(calls) == 4:\n        raise ArithmeticError('my own words')\n"
    header = f"import itertools, os\ncalls = itertools.count(1)\nopen({str(mark)!r}, 'w').close()\n"
    text = header + loss.read_text().replace("    output = model", failure + "    output = model")
    loss.write_text(text)
    line = text.splitlines().index("        raise ArithmeticError('my own words')") + 1

    write = validation.ValidatedRun.write
    monkeypatch.setattr(validation.ValidatedRun, "write", lambda self: (write(self), shutil.rmtree(loss.parent)))
    run = tmp_path / "run"
    settings = SETTINGS | override | {"data.path": tokens, "optim.z_loss": 0, "log.tensorboard": True}
    with pytest.raises(api.JobFailed):
        api.train("tiny", settings, out=run)

    mark.unlink()
    verdict = api.doctor(run)
    assert verdict.cause == "user-exception"
    assert "ArithmeticError: my own words" in verdict.summary
    assert re.search(rf"my_loss.py\W+(line )?{line}\b", repr(verdict))
    assert api.status(run)[0].state == "failed"
    assert not api.stop(run)
    page = api.report(run).read_text()
    assert ">accuracy<" in page
    assert f"{loss}:loss" in page
    assert not mark.exists()
    logged = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("accuracy")
    assert [each.value for each in logged] == pytest.approx([row["accuracy"] for row in metrics(run)])
