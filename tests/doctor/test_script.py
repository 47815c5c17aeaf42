"""`rankwise doctor SCRIPT`."""

import os
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.api import doctor
from rankwise.cli import main
from rankwise.doctor.causes import CAUSES
from rankwise.doctor.sbatch import diagnose_script
from rankwise.errors import UserError
from rankwise.store.run import RunFolder
from tests.doctor.cases import saved
from tests.tiny import write_corpus

RELEASED_JOBS = Path(__file__).parent.parent / "released/jobs/0.1.0"


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    """Make the programs exist that the scripts start. test_preflight.py is about those that do not."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    for name in ("python", "torchrun", "accelerate", "t.py", "prepare.py", "count.py"):
        (tmp_path / name).touch(0o755)


@pytest.fixture
def check(tmp_path):
    return lambda text: doctor(saved(tmp_path, text, "job.sbatch"))


def job(options, body):
    """Write a script. `options` are its directives, separated by semicolons."""
    directives = "".join(f"#SBATCH {option}\n" for option in options.split(";"))
    return f"#!/bin/bash\n{directives}\n{body}\n"


def test_windows_line_endings_come_first_and_the_other_faults_after(check):
    found = check(job("-o logs/%j.out", "python t.py").replace("\n", "\r\n"))
    assert found.cause == "crlf-script"
    assert "missing-log-dir" in found.evidence[-1]


@pytest.mark.parametrize(
    ("lines", "ignored"),
    [
        ("set -e\n#SBATCH --time=5", True),
        ("#SBATCH -J $NAME", True),
        ("#SBATCH --output=${SCRATCH}/a.out", True),
        ("#SBATCH --output=~/a.out", True),
        ("#SBATCH -N1\n  #SBATCH --time=5", True),
        ("#SBATCH -N1\n#sbatch --time=5", True),
        ("#SBATCH \u2013time=5", True),
        ("# SBATCH --time=5", True),
        ("#SBATCH -N1\n\n   # a comment\n#SBATCH --time=5  # costs $5", False),
        ("#SBATCH -N1\n##SBATCH --time=$T\n# SBATCH --mem=4G\nls\n##SBATCH -p gpu", False),
        ("#SBATCH -N1\nsbatch <<'END'\n#!/bin/bash\n#SBATCH -J $NEXT\nEND", False),
    ],
)
def test_ignored_directives(check, lines, ignored):
    expected = "sbatch-directive-ignored" if ignored else "healthy"
    assert check(f"#!/bin/bash\n{lines}\nhostname\n").cause == expected


def test_the_log_folder_must_exist_before_the_script_runs(check, tmp_path):
    for options in ("--output=logs/%j.out", "-e logs/%x.err", f"-D {tmp_path}/logs;-o a.out", "-J logs;-o %x/a.out"):
        assert check(job(options, "mkdir -p logs")).cause == "missing-log-dir"
    (tmp_path / "logs").mkdir()
    assert check(job("--output=logs/%j.out;-e /dev/null", "ls")).cause == "healthy"
    assert check(job("--output=logs/%j/a.out", "ls")).cause == "missing-log-dir"


def test_a_doubled_percent_sign_in_a_logs_folder_stands_for_one(check, tmp_path):
    text = job("--output=50%%up/%j.out", "ls")
    assert check(text).cause == "missing-log-dir"
    (tmp_path / "50%up").mkdir()
    assert check(text).cause == "healthy"


@pytest.mark.parametrize(
    ("options", "body", "fits"),
    [
        ("-N 2;--gres=gpu:4;--ntasks-per-node=1", "srun torchrun --nnodes=2 --nproc_per_node=4 t.py", True),
        ("-N 2;--gres=gpu:4;--ntasks-per-node=4", "srun torchrun --nnodes=2 --nproc_per_node=4 t.py", False),
        ("-N 2;--gres=gpu:4;--ntasks-per-node=4", "srun --ntasks-per-node=1 torchrun --nproc-per-node 4 t.py", True),
        ("-N 2;--gres=gpu:4", "torchrun --nnodes=2 --nproc_per_node=4 t.py", False),
        ("-N2;--gpus-per-node=a100:4", "N=4\nsrun torchrun \\\n  --nnodes $N \\\n  t.py", False),
        ("-N2;--gpus=8", "srun torchrun --nnodes $SLURM_NNODES --nproc_per_node ${SLURM_GPUS_ON_NODE} t.py", True),
        ("--gres=gpu:a6000:2", "torchrun --standalone --nproc_per_node=4 t.py", False),
        ("--gres=gpu:4", "torchrun --standalone --nproc_per_node=2 t.py", False),
        ("--gres=gpu:4", "for lr in 1 2; do\ntorchrun --nproc_per_node=2 t.py $lr &\ndone\nwait", True),
        ("-N2;--gres=gpu:4;--ntasks-per-node=4", "for x in a b; do ls $x; done\nsrun torchrun t.py", False),
        ("-N2;--gres=gpu:4", 'CMD="torchrun --nnodes 2 --nproc_per_node 4 t.py"\nsrun bash -c "$CMD"', True),
        ("-N2;--gres=gpu:4", 'CMD="\naccelerate launch --num_machines 2 t.py\n"\nsrun bash -c "$CMD"', True),
        ("-N2;--gres=gpu:4", "go() {\n  torchrun --nnodes 2 t.py\n}\nexport -f go\nsrun bash -c go", True),
        ("-N2;--gres=gpu:4", "srun --jobid $SLURM_JOBID bash -c '\n  torchrun --nnodes 2 t.py'", True),
        ("-N2;--gres=gpu:4", "IP=$(srun -N1 -n1 hostname -i)\ntorchrun --nnodes 2 t.py", False),
        ("-N2;--gres=gpu:4;--ntasks-per-node=4", "srun python t.py --trainer.devices 4 --num_nodes 2", True),
        ("-N2;--gres=gpu:4;--ntasks-per-node=4", "srun python t.py trainer.num_nodes=1", False),
        ("--gres=gpu:4;--ntasks-per-node=1", "srun python t.py --devices=4", False),
        ("--gres=gpu:4;--ntasks-per-node=1", "# Lightning\nsrun python t.py", False),
        ("--gres=gpu:4;--ntasks-per-node=2", "srun python t.py", False),
        ("--gres=gpu:4;--ntasks=8", "srun python t.py", False),
        ("--gres=gpu:4;--ntasks-per-node=4", "python t.py", False),
        ("--gres=gpu:4;--ntasks-per-node=4", "python prepare.py\nsrun -n1 python count.py\nsrun python t.py", True),
        ("-N2;-n8;--gpus-per-task=1", "srun python t.py", True),
        ("--gres=gpu:4", "python t.py", True),
        ("--gres=gpu:1;--ntasks=8", "python t.py", True),
        ("--ntasks=16", "srun python prepare.py", True),
        ("-N2;--gres=gpu:4", "srun python -m rankwise train --out run", True),
    ],
)
def test_tasks_against_gpus(check, options, body, fits):
    expected = "healthy" if fits else "task-count-mismatch"
    assert check(job(options, body)).cause == expected


def test_an_empty_script_is_refused(check):
    with pytest.raises(UserError, match="empty"):
        check("")


def test_one_task_for_several_gpus_depends_on_the_program(check, tmp_path):
    text = job("--gres=gpu:4", "srun python t.py")
    assert check(text).suspects == ["task-count-mismatch"]
    for source, cause in (("mp.spawn(run)", "healthy"), ("import lightning", "task-count-mismatch")):
        saved(tmp_path, source, "t.py")
        assert check(text).cause == cause


@pytest.fixture
def dry_run(capsys):
    """Return a function that runs a command with --dry-run, and returns the scripts that it prints."""

    def run(command, *words):
        assert main([command, "--site", "snellius-h100", "--dry-run", *map(str, words)]) == 0
        scripts = re.findall(r"^#!/bin/bash\n.*?(?=^#!/bin/bash\n|\Z)", capsys.readouterr().out, re.M | re.S)
        assert scripts
        return scripts

    return run


@pytest.mark.parametrize(("command", "setting"), [("train", "train.seed=1"), ("sweep", "train.seed=1,2")])
def test_our_training_scripts_are_healthy(check, dry_run, tokens, tmp_path, command, setting):
    (script,) = dry_run(command, "tiny", f"data.path={tokens}", setting, "--out", tmp_path / "a $run", "--ranks", 8)
    assert check(script).cause == "healthy"


@pytest.mark.parametrize("program", ["torchrun --nnodes=2 --nproc_per_node=4 t.py", "python t.py --devices 4"])
def test_our_scripts_for_third_party_programs_are_healthy(check, dry_run, tmp_path, program):
    (script,) = dry_run("submit", "--out", tmp_path / "a $run", "--ranks", 8, "--", *program.split())
    assert check(script).cause == "healthy"


def test_our_tokenizing_scripts_are_healthy(check, dry_run, tmp_path):
    corpus = write_corpus(tmp_path / "text.jsonl")
    tasks, merge = dry_run("tokenize", corpus, "--tokenizer", "bytes", "--out", tmp_path / "tokens")
    assert check(tasks).cause == "healthy"
    assert check(merge).cause == "healthy"


@pytest.mark.parametrize("kind", ["run", "sweep", "program"])
def test_the_scripts_of_the_first_release_are_healthy(check, kind):
    assert check((RELEASED_JOBS / "queued" / kind / "job.sbatch").read_text()).cause == "healthy"


def test_our_script_in_a_run_folder_needs_its_log_folder(dry_run, tmp_path):
    run = tmp_path / "run"
    (script,) = dry_run("submit", "--out", run, "--", "python", "t.py")
    stored = saved(run, script, "job.sbatch")
    RunFolder(run).record_program(["python", "t.py"])
    RunFolder(run).record_submission("12", ranks=1)
    assert doctor(stored).cause == "missing-log-dir"
    (run / "logs").mkdir()
    assert doctor(stored).cause == "healthy"


PIECES = ["#SBATCH ", "-N", "-n", "-o ", "--gres=gpu:", "--gpus=", "--ntasks-per-node=", "--gpus-per-task=", "0", "2"]
PIECES += ["\n", " ", "\\", "'", "$X", "X=", "\0", "/", "x" * 300, "srun ", "torchrun ", "python t.py", "<<E"]


@given(st.lists(st.sampled_from(PIECES), max_size=40))
def test_any_script_gets_a_verdict(pieces):
    assert diagnose_script("#!/bin/bash\n#SBATCH " + "".join(pieces)).cause in CAUSES
