import inspect
import re
import subprocess
import sys

import pytest

from rankwise import api
from rankwise.recipe import packaged_recipes
from rankwise.store.run import RunFolder
from tests.tiny import REPOSITORY, metrics, rankwise, train_words, write_corpus


def test_from_text_to_model_in_an_awkward_folder(tmp_path):
    here = tmp_path / "a b 'c' $d %e [f] é"
    here.mkdir()
    (here / "random.py").write_text("raise SystemExit('a file of the user was imported')")
    options = {"cwd": here, "program": [sys.executable, "-P", "-m", "rankwise"]}
    made = rankwise("tokenize", write_corpus(here / "in.jsonl"), "--tokenizer", "bytes", "--out", "tokens", **options)
    assert re.fullmatch(r"tokens: [\d,]+ training and [\d,]+ validation tokens .*\n", made.out)
    assert rankwise(*train_words("tokens", "run", "--gpus", 2), **options).out == "run: finished at step 40\n"
    sample = rankwise("generate", "run", "--prompt", "the", "--top-k", 3, **options)
    assert (sample.out[:3], len(sample.out) > 20, sample.err) == ("the", True, "")
    assert "logits differ from ours by" in rankwise("export", "run", "--out", "model", **options).err
    assert (here / "model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tokenize missing.txt --tokenizer bytes --out out", "no file missing.txt"),
        ("tokenize in.jsonl --tokenizer ./missing --out out", "no folder ./missing"),
        ("tokenize in.jsonl --tokenizer bytes --out out --val-fraction 10", "For 1%, write 0.01"),
        ("tokenize in.jsonl --tokenizer bytes --out in.jsonl/out", "Not a directory"),
        ("train tinny --out out", "Did you mean tiny?"),
        ("train in.jsonl --out out", "not valid TOML"),
        ("train data.path=in.jsonl --out out", "rankwise tokenize"),
        ("train data.path=x --out in.jsonl", "is a file"),
        ("stop .", "is not a run"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(words, message, tmp_path):
    write_corpus(tmp_path / "in.jsonl")
    command = rankwise(*words.split(), cwd=tmp_path, status=2)
    assert re.fullmatch(f"rankwise: .*{re.escape(message)}.*\n", command.err)
    assert (command.out, [path.name for path in tmp_path.iterdir()]) == ("", ["in.jsonl"])


def test_help_and_the_checks_before_a_run_do_not_import_torch():
    program = "import sys, rankwise.cli, rankwise.train.rank, rankwise.tokenize.job; print('torch' in sys.modules)"
    assert rankwise(program=[sys.executable, "-c", program]).out == "False\n"


def test_help_tells_the_truth_about_recipes_and_defaults(monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    assert all(name in rankwise("train", "--help").out for name in packaged_recipes())
    for function in (api.tokenize, api.generate):
        text = rankwise(function.__name__, "--help").out
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.default not in (None, parameter.empty):
                assert re.search(rf"--{name.replace('_', '-')} .*\(default: {parameter.default}\)", text)


def install(source, target):
    """Only rankwise goes into `target`; its dependencies are this environment's."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", target, source], check=True)
    return {
        path.relative_to(target): path.read_bytes()
        for path in target.glob("rankwise/**/*")
        if path.is_file() and path.suffix != ".pyc"
    }


@pytest.mark.slow
def test_the_demo_runs_offline_from_a_wheel_and_a_git_url_installs_the_same(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, REPOSITORY], check=True)
    subprocess.run(["tar", "-xf", next(tmp_path.glob("*.tar.gz")), "-C", tmp_path], check=True)
    source = next(path for path in tmp_path.glob("rankwise-*") if path.is_dir())
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        subprocess.run([*git, *words], check=True)
    assert install(next(tmp_path.glob("*.whl")), tmp_path / "wheel") == install(
        f"git+file://{source}", tmp_path / "git"
    )

    env = {"PYTHONPATH": str(tmp_path / "wheel"), "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    where = rankwise(program=[sys.executable, "-c", "import rankwise; print(rankwise)"], cwd=tmp_path, env=env).out
    assert str(tmp_path / "wheel") in where
    recipe = tmp_path / "wheel/rankwise/recipes/tiny.toml"  # a quarter of the arithmetic tells the same story
    recipe.write_text(recipe.read_text().replace("width = 128", "width = 64\nhidden = 128"))
    out = rankwise("demo", program=[tmp_path / "wheel/bin/rankwise"], cwd=tmp_path, env=env).out
    story = r"SIGKILL.*Recovery: the next attempt went on from step \d+.*Sample: The function .{20}.*they lean: layer"
    assert re.search(story, out, re.DOTALL)
    run = tmp_path / "rankwise-demo/run"
    assert (api.status(run)[0].state, RunFolder(run).history().attempts[0].verdict.rank) == ("finished", 1)
    assert metrics(run)[0]["loss"] > 5 > 2.4 > metrics(run)[-1]["loss"]
    assert "SIGKILL" in (run.parent / "report.html").read_text()
