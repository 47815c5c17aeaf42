"""Runs that go on from another run's checkpoint."""

import itertools
import os
import shutil
import signal
import sys
from collections import Counter

import numpy as np
import pytest

from rankwise import api
from rankwise.data.batches import Batches
from rankwise.data.chat_data import ChatData
from rankwise.errors import UserError
from rankwise.jobs.step_time import measure_step_seconds
from rankwise.store.checkpoints import Checkpoints
from rankwise.store.run import RunFolder
from rankwise.store.sweep import Rungs, SweepManifest
from rankwise.sweep import start
from rankwise.train import validation
from rankwise.train.fork_point import ForkRequest, split_step
from rankwise.train.job import TrainRequest
from tests.data.chat_folders import random_chats, write_chat_folder
from tests.jobs.queued_run import Job, write_site
from tests.tiny import assert_identical, curve, saved_steps, snapshot, state, train_words, write_corpus
from tests.train.forked_ranks import rankwise_on_ranks, run_on_ranks

WSD = ["optim.schedule=wsd", "optim.decay_fraction=0.25", "model.layers=1", "eval.every=0"]
CHANGES_TO_FILES = {"os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir", "os.symlink"}


@pytest.fixture
def parent(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "parent")


@pytest.fixture(scope="module")
def other_tokens(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    text = write_corpus(folder / "text.jsonl", seed=1)
    api.tokenize(text, tokenizer="bytes", out=folder / "tokens", val_fraction=0.1)
    return folder / "tokens"


def check(out, parent=None, step=None, settings=None):
    fork = ForkRequest(parent, step) if parent else None
    return validation.check_request(RunFolder(out), TrainRequest(out, None, settings or {}, 1, fork=fork))


def make(out, parent, step=None, settings=None):
    """Make a branch as a submission does, without training it."""
    validated = check(out, parent, step, settings)
    out.mkdir(exist_ok=True)
    validated.write()
    return validated


def pretend_saved(run, step):
    """Give a run a checkpoint of a later step, without the time that training takes."""
    checkpoints = RunFolder(run).checkpoints
    held = check(run.with_name("unused"), run, settings={"train.steps": 10**6}).fork_point.held
    shutil.copytree(held.checkpoint.tensors.folder, checkpoints.partial(step))
    checkpoints.commit(step, held._list_parts())


def read_rows(validated, steps):
    """List what a run reads in these steps, row by row."""
    config = validated.manifest.config
    data = validated.corpus.train
    position = validated.manifest.position
    batch = config.train.batch
    if isinstance(data, ChatData):
        places = [place for step in steps for place in data.positions_of(step - position.step, batch)]
        return [tuple(data.row_at(place, config.train.seed, position).numbers) for place in places]
    batches = Batches(config.data.seq_len, batch, batch, 257, 0, 1, position)
    return [tuple(row) for step in steps for row in np.concatenate(batches.train(data, config.train.seed, step))]


def test_an_unchanged_branch_equals_its_parent_and_outlives_it(parent, finished_run, tmp_path):
    branch = tmp_path / "branch"
    before = snapshot(parent)
    make(branch, parent, 30)
    assert snapshot(parent) == before
    shutil.rmtree(parent)

    assert "Resuming from step 30" in rankwise_on_ranks(1, "train", "--from", f"{parent}@30", "--out", branch).err
    assert_identical(state(branch), state(finished_run))
    assert curve(branch) == curve(finished_run)[30:]
    manifest = RunFolder(branch).manifest()
    assert (manifest.fork.path, manifest.fork.step) == (str(parent), 30)
    assert manifest.fork.run == RunFolder(finished_run).manifest().id != manifest.id
    assert snapshot(branch / "tokenizer").keys()


def test_a_decay_from_a_trunk_equals_the_shorter_run(tokens, tmp_path):
    trunk, decay, short = tmp_path / "trunk", tmp_path / "decay", tmp_path / "short"
    saving = ["checkpoint.every=4", "checkpoint.keep=1", "checkpoint.keep_every=6"]
    rankwise_on_ranks(2, *train_words(tokens, trunk, *WSD, *saving, "train.steps=14"))
    assert saved_steps(trunk) == [6, 12, 14]
    rankwise_on_ranks(2, *train_words(tokens, short, *WSD, "train.steps=8"))
    shown = rankwise_on_ranks(2, "train", "--from", f"{trunk}@6", "train.steps=8", "--out", decay).err
    assert "was 0.01 at step 6. It is 0.0055 in the next step, and 0.001 in the last" in shown
    assert_identical(state(decay), state(short))
    assert curve(decay) == curve(short)[6:]

    RunFolder(trunk).checkpoints.prune(keep=1)  # as after a resume without checkpoint.keep_every
    assert saved_steps(trunk) == [6, 12, 14]


def test_a_branch_with_another_muon_rate_names_that_rate(parent, tmp_path, caplog):
    caplog.set_level("INFO", "rankwise")
    make(tmp_path / "branch", parent, 30, {"optim.muon_lr": 0.001, "optim.schedule": "wsd"}).announce("1 rank")
    assert "Their rate goes from 0.000521 to 0.001." in caplog.text


def test_all_ranks_save_by_the_clock(tokens, tmp_path):
    settings = ["train.steps=12", "checkpoint.every=1000", "checkpoint.keep=100", *WSD]
    rankwise_on_ranks(2, *train_words(tokens, tmp_path, *settings, "checkpoint.minutes=1e-9"))
    steps = saved_steps(tmp_path)
    assert (steps[0], steps[-1]) == (1, 12)
    assert RunFolder(tmp_path).checkpoints.at(1)


def test_a_branch_with_another_batch_trains_on_and_counts_its_tokens(parent, tmp_path):
    branch = tmp_path / "branch"
    tokens = 30 * 7 * 16 + 2 * 3 * 16
    words = ["train", "--from", f"{parent}@30", "train.batch=3", f"train.tokens={tokens}", "--out", branch]
    assert "goes on after the 210 sequences" in rankwise_on_ranks(1, *words).err
    assert [(row["step"], row["tokens"]) for row in curve(branch)] == [(31, tokens - 3 * 16), (32, tokens)]
    assert "already taken 32 steps" in rankwise_on_ranks(1, *words).err
    rows = RunFolder(branch).metrics()
    assert measure_step_seconds(rows) == pytest.approx(3 * 16 / rows[-1]["tokens_per_s"])

    shutil.rmtree(parent)
    page = api.report(branch).read_text()
    assert f"forked from {parent} at step 30" in page
    assert "training, step 30:" in page
    assert "validation, step 20:" in page
    assert "step 40:" not in page


def test_each_path_goes_on_where_the_parent_left_it(parent, tokens, other_tokens, tmp_path):
    long = {"train.steps": 1000}
    own_order = read_rows(check(parent), range(1, 60))
    other_order = read_rows(check(tmp_path / "new", parent, 30, {"data.path": other_tokens}), range(31, 60))
    smaller = check(tmp_path / "smaller", parent, 30, {"train.batch": 2})
    assert read_rows(smaller, [31, 32]) == own_order[210:214]

    mix = {"data.path": [other_tokens, tokens], "data.weights": [1, 3], "train.batch": 4}
    mixed = make(tmp_path / "mixed", parent, 30, long | mix)
    assert Counter(read_rows(mixed, range(31, 36))) == Counter(own_order[210:225] + other_order[:5])

    pretend_saved(tmp_path / "mixed", 35)
    same = check(tmp_path / "same", tmp_path / "mixed")
    assert read_rows(same, [36, 37]) == read_rows(mixed, [36, 37])
    shifted = check(tmp_path / "shifted", tmp_path / "mixed", settings={"data.weights": [1, 1]})
    assert Counter(read_rows(shifted, [36, 37])) == Counter(own_order[225:229] + other_order[5:9])
    assert shifted.manifest.tokens_at(37) == (30 * 7 + 7 * 4) * 16


def test_chats_go_on_where_the_parent_left_them(parent, tmp_path):
    chats = write_chat_folder(tmp_path / "chats", random_chats(50, longest=16))
    tuned = make(tmp_path / "tuned", parent, 30, {"data.path": chats, "train.epochs": 2})
    rows = tuned.corpus.train.count_rows()
    epoch_steps = tuned.corpus.train.count_epoch_steps(7)
    assert rows % 7, "so that the batches are not full"
    assert tuned.manifest.config.steps == 30 + 2 * epoch_steps

    pretend_saved(tmp_path / "tuned", 33)
    single = check(tmp_path / "single", tmp_path / "tuned", settings={"train.batch": 1, "train.epochs": 1})
    read = read_rows(tuned, range(31, 34)) + read_rows(single, range(34, single.manifest.config.steps + 1))
    assert sorted(itertools.chain(*read)) == list(range(50))


@pytest.mark.parametrize(
    ("step", "settings", "message"),
    [
        (35, {}, "no checkpoint of step 35. The steps that it has are: 30, 40"),
        (0, {}, "no checkpoint of step 0"),
        (None, {}, "starts after step 40, and its length gives it no further step"),
        (30, {"train.tokens": 100}, "no further step"),
        (30, {"model.layers": 3}, "cannot change model.layers from 2 to 3"),
        (30, {"optim.name": "adamw"}, "cannot change optim.name from muon to adamw"),
        (30, {"optim.code": "torch.optim:SGD"}, "cannot change optim.code from none to torch.optim:SGD,"),
    ],
)
def test_what_cannot_be_a_branch_is_refused(finished_run, tmp_path, step, settings, message):
    with pytest.raises(UserError, match=message):
        api.train(None, settings, out=tmp_path / "branch", from_run=finished_run, from_step=step)
    assert not (tmp_path / "branch").exists()


def test_a_wrong_parent_is_refused(parent, tokens, tmp_path):
    branch = tmp_path / "branch"
    for path, message in {
        tmp_path / "nothing": "does not exist",
        tokens: "not a run",
        parent / "checkpoints/step-30": "part of the run .* 30, 40",
    }.items():
        with pytest.raises(UserError, match=message):
            check(branch, path)
    with pytest.raises(UserError, match=r"no whole number after the @.* 30, 40"):
        split_step(f"{parent}@last")
    with pytest.raises(UserError, match="not as a branch"):
        check(parent, parent, 30)
    (np.arange(2000, dtype=np.uint16) % 200).tofile(tmp_path / "bare.bin")
    with pytest.raises(UserError, match="has no tokenizer"):
        check(branch, parent, 30, {"data.path": tmp_path / "bare.bin", "data.dtype": "uint16"})

    make(branch, parent, 30)
    with pytest.raises(UserError, match=r"started from .*parent@30, not from .*parent@40"):
        check(branch, parent, 40)
    with pytest.raises(UserError, match=r"was started with optim.lr=0\.01"):
        check(branch, parent, 30, {"optim.lr": 0.5})
    moved = parent.rename(tmp_path / "run@7")
    assert split_step(str(moved)) == (str(moved), None)
    assert check(branch, moved).resume.step == 30

    (weights,) = moved.glob("checkpoints/step-40/*.safetensors")
    weights.write_bytes(weights.read_bytes()[::-1])
    with pytest.raises(UserError, match=r"step-40 is damaged.* 30, 40"):
        check(tmp_path / "second", moved)
    shutil.rmtree(branch / "checkpoints")
    with pytest.raises(UserError, match=r"is a branch of .* but it has no checkpoint"):
        check(branch)


def test_the_parent_may_prune_while_the_branch_is_made(parent, finished_run, tmp_path, monkeypatch):
    validated = check(tmp_path / "late", parent, 30)
    RunFolder(parent).checkpoints.prune(keep=1)
    (tmp_path / "late").mkdir()
    validated.write()
    assert check(tmp_path / "late").resume.step == 30
    assert_identical(state(tmp_path / "late"), state(finished_run, 30))

    def save_and_prune_first(checkpoints, step, **options):
        monkeypatch.undo()
        pretend_saved(parent, 50)
        checkpoints.prune(keep=1)
        return checkpoints.at(step, **options)

    monkeypatch.setattr(Checkpoints, "at", save_and_prune_first)
    assert check(tmp_path / "newest", parent, settings={"train.steps": 60}).resume.step == 50


def die_while_making(branch, parent, changes_left):
    def count(event, arguments):
        nonlocal changes_left
        if event in CHANGES_TO_FILES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            changes_left -= 1
            if changes_left < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    make(branch, parent, 30)
    os._exit(0)


def kill_before_each_change(parent, folder):
    """Return the branches that are left by a kill before the first change to a file, before the second, and so on."""
    check(folder / "warm-up", parent, 30)
    for changes in itertools.count():
        child = os.fork()
        if child == 0:
            die_while_making(folder / str(changes), parent, changes)
        if os.waitpid(child, 0)[1] == 0:
            break
    return [folder / str(number) for number in range(changes + 1)]


def test_a_kill_at_any_moment_leaves_a_branch_or_a_folder_that_cannot_train(parent, tmp_path):
    before = snapshot(parent)
    (result,) = run_on_ranks(1, kill_before_each_change, parent, tmp_path)
    *unfinished, finished = result.value
    assert len(unfinished) > 15
    for branch in unfinished:
        with pytest.raises(UserError, match=r"No data was given|with --from again"):
            check(branch)
        make(branch, parent, 30)
        assert check(branch).resume.step == 30
        assert {path.name for path in branch.rglob("*")} == {path.name for path in finished.rglob("*")}
    assert snapshot(parent) == before


def test_a_sweep_adds_branches_after_its_parent_is_gone(parent, finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(start, "run_trials", lambda *_: None)
    out = tmp_path / "sweep"
    api.sweep(None, {"train.steps": 38}, grid={"optim.lr": [0.1, 0.2]}, out=out, from_run=parent, from_step=30)
    with pytest.raises(UserError, match=r"started from .*parent@30, not from .*parent@40"):
        api.sweep(grid={"optim.lr": [0.3]}, out=out, from_run=parent, from_step=40)
    with pytest.raises(UserError, match="is a sweep"):
        check(out, parent, 30)
    shutil.rmtree(parent)
    out = out.rename(tmp_path / "moved")
    api.sweep(grid={"optim.lr": [0.3]}, out=out)

    sweep = SweepManifest.read(out)
    assert [status.path.name for status in api.status(out)] == list(sweep.trials) == ["lr-0.1", "lr-0.2", "lr-0.3"]
    assert {status.step for status in api.status(out)} == {30}
    for name in sweep.trials:
        validated = check(out / name)
        assert (validated.manifest.fork.path, validated.resume.step) == (str(parent), 30)
        assert validated.manifest.config.steps == 38
    assert_identical(state(out / "lr-0.3"), state(finished_run, 30))
    assert Rungs(out / "lr-0.3", sweep, 38, 112, 4).steps == {31, 32, 34}


@pytest.mark.slow
@pytest.mark.slurm
def test_the_parent_may_be_deleted_while_the_branch_is_queued(slurm, parent, finished_run, tmp_path):
    queueing = api.Queueing(write_site(tmp_path, 'sbatch = "--hold"'))
    branch = tmp_path / "branch"
    submitted = api.submit_training(out=branch, queueing=queueing, from_run=parent, from_step=30)
    shutil.rmtree(parent)
    slurm.run("scontrol", "release", submitted.job_id)
    assert Job(slurm, branch).ends().state == "finished"
    assert_identical(state(branch), state(finished_run))
