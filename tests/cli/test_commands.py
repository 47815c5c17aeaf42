import inspect
import re
import subprocess
import sys

import pytest

from rankwise import __version__, api
from rankwise.cli import main, make_parsers
from rankwise.recipe import packaged_recipes
from rankwise.store.run import RunFolder
from tests.tiny import REPOSITORY, metrics, rankwise, train_words, write_corpus


@pytest.mark.slow
def test_from_text_to_model_in_an_awkward_folder(tmp_path, monkeypatch, capsys):
    folder = tmp_path / "a b 'c' $d %e [f] é"
    folder.mkdir()
    (folder / "random.py").write_text("raise SystemExit('a file of the user was imported')")
    write_corpus(folder / "in.jsonl")

    # These two commands start child processes, which must not import the user's random.py.
    options = {"cwd": folder, "program": [sys.executable, "-P", "-m", "rankwise"]}
    tokenized = rankwise("tokenize", "in.jsonl", "--tokenizer", "bytes", "--out", "tokens", **options)
    assert re.fullmatch(r"tokens: [\d,]+ training and [\d,]+ validation tokens .*\n", tokenized.out)
    trained = rankwise(*train_words("tokens", "run", "--gpus", 2), **options)
    assert trained.out == "run: finished at step 40\n"

    monkeypatch.chdir(folder)
    assert main(["generate", "run", "--prompt", "the", "--top-k", "3"]) == 0
    sample = capsys.readouterr()
    assert sample.out.startswith("the")
    assert sample.out != "the\n"
    assert sample.err == ""

    assert main(["export", "run", "--out", "model"]) == 0
    exported = capsys.readouterr()
    assert exported.out == "model: ready for transformers\n"
    assert "logits" in exported.err
    assert (folder / "model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tokenize missing.txt --tokenizer bytes --out out", "no file missing.txt"),
        ("tokenize in.jsonl --tokenizer ./missing --out out", "no folder ./missing"),
        ("tokenize in.jsonl --tokenizer bytes --out out --val-fraction 10", "For 1%, write 0.01"),
        ("tokenize in.jsonl --tokenizer bytes --out in.jsonl/out", "Not a directory"),
        ("tokenize in.jsonl --tokenizer bytes --out out --wait", "Add --site"),
        ("train tinny --out out", "Did you mean tiny?"),
        ("train in.jsonl --out out", "not valid TOML"),
        ("train data.path=in.jsonl --out out", "rankwise tokenize"),
        ("train data.path=x --out in.jsonl", "is a file"),
        ("stop .", "is not a run"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(words, message, tmp_path, monkeypatch, capsys):
    write_corpus(tmp_path / "in.jsonl")
    monkeypatch.chdir(tmp_path)
    assert main(words.split()) == 2
    output = capsys.readouterr()
    assert re.fullmatch(f"rankwise: .*{re.escape(message)}.*\n", output.err)
    assert output.out == ""
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"rankwise {__version__}\n"


def test_help_and_the_checks_before_a_run_do_not_import_torch():
    program = "import sys, rankwise.cli, rankwise.train.rank, rankwise.tokenize.job; print('torch' in sys.modules)"
    assert rankwise(program=[sys.executable, "-c", program]).out == "False\n"


def help_text(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    _, parsers = make_parsers()
    return parsers[command].format_help()


def test_help_names_every_recipe(monkeypatch):
    text = help_text("train", monkeypatch)
    assert [name for name in packaged_recipes() if name not in text] == []


@pytest.mark.parametrize("function", [api.tokenize, api.generate])
def test_help_gives_the_defaults_of_the_function(function, monkeypatch):
    text = help_text(function.__name__, monkeypatch)
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.default not in (None, parameter.empty) and not isinstance(parameter.default, bool):
            assert re.search(rf"--{name.replace('_', '-')} .*\(default: {parameter.default}\)", text)


def test_the_parser_takes_the_number_of_a_gpu():
    _, parsers = make_parsers()
    assert parsers["eval"].parse_args(["run", "--device", "cuda:1"]).device == "cuda:1"


def test_a_character_that_the_terminal_lacks_is_replaced(tmp_path):
    log = tmp_path / "job.log"
    log.write_text("OSError: [Errno 28] No space left on device: '日本'\n")
    assert "device: '??'" in rankwise("doctor", log, env={"PYTHONIOENCODING": "ascii"}).out


def install(source, target):
    """Install only rankwise into `target`, and return its files. The dependencies are this environment's."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", target, source], check=True)
    return {
        path.relative_to(target): path.read_bytes()
        for path in target.glob("rankwise/**/*")
        if path.is_file() and path.suffix != ".pyc"
    }


def unpack_as_git_repository(archive):
    subprocess.run(["tar", "-xf", archive, "-C", archive.parent], check=True)
    source = archive.with_name(archive.name.removesuffix(".tar.gz"))
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        subprocess.run([*git, *words], check=True)
    return source


@pytest.mark.slow
def test_the_demo_runs_offline_from_a_wheel_and_a_git_url_installs_the_same(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, REPOSITORY], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    (archive,) = tmp_path.glob("*.tar.gz")
    installed = tmp_path / "wheel"
    assert install(wheel, installed) == install(f"git+file://{unpack_as_git_repository(archive)}", tmp_path / "git")

    env = {"PYTHONPATH": str(installed), "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    imported = rankwise(program=[sys.executable, "-c", "import rankwise; print(rankwise)"], cwd=tmp_path, env=env)
    assert str(installed) in imported.out

    # A narrower model shows the same things with a quarter of the arithmetic.
    recipe = installed / "rankwise/recipes/tiny.toml"
    recipe.write_text(recipe.read_text().replace("width = 128", "width = 64\nhidden = 128"))
    out = rankwise("demo", program=[installed / "bin/rankwise"], cwd=tmp_path, env=env).out
    assert "Cause: rank-stalled, rank 1" in out
    assert "stopped by a signal" in out
    assert re.search(r"Recovery: the next attempt resumed from step \d+", out)
    assert "Sample: The function " in out
    assert "layer 0 predicts" in out

    run = tmp_path / "rankwise-demo/run"
    assert api.status(run)[0].state == "finished"
    assert RunFolder(run).history().attempts[0].verdict.rank == 1
    assert metrics(run)[0]["loss"] > 5
    assert metrics(run)[-1]["loss"] < 2.4
    assert "rank-stalled" in (run.parent / "report.html").read_text()
