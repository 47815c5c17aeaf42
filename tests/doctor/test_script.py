from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.api import doctor
from rankwise.doctor.causes import CAUSES
from rankwise.doctor.sbatch import diagnose_script
from rankwise.errors import UserError
from rankwise.slurm import script
from rankwise.slurm.site import load_site
from tests.doctor.cases import saved


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text: doctor(saved(tmp_path, text, "job.sbatch"))


def job(options, body):
    return "#!/bin/bash\n" + "".join(f"#SBATCH {option}\n" for option in options.split(";")) + f"\n{body}\n"


def test_windows_line_endings_come_first_and_the_other_faults_after(check):
    found = check(job("-o logs/%j.out", "python train.py").replace("\n", "\r\n"))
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
    assert check(f"#!/bin/bash\n{lines}\nhostname\n").cause == ("sbatch-directive-ignored" if ignored else "healthy")


def test_the_log_folder_must_exist_before_the_script_runs(check, tmp_path):
    for options in ("--output=logs/%j.out", "-e logs/%x.err", f"-D {tmp_path}/logs;-o a.out", "-J logs;-o %x/a.out"):
        assert check(job(options, "mkdir -p logs")).cause == "missing-log-dir"
    (tmp_path / "logs").mkdir()
    assert check(job("--output=logs/%j.out;-e /dev/null", "ls")).cause == "healthy"
    assert check(job("--output=logs/%j/a.out", "ls")).cause == "missing-log-dir"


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
    assert check(job(options, body)).cause == ("healthy" if fits else "task-count-mismatch")


def test_an_empty_script_is_refused(check):
    with pytest.raises(UserError, match="empty"):
        check("")


def test_one_task_for_several_gpus_depends_on_the_program(check, tmp_path):
    text = job("--gres=gpu:4", "srun python t.py")
    assert check(text).suspects == ["task-count-mismatch"]
    for source, cause in (("mp.spawn(run)", "healthy"), ("import lightning", "task-count-mismatch")):
        saved(tmp_path, source, "t.py")
        assert check(text).cause == cause


@pytest.mark.parametrize("tasks", ["per-node", "per-gpu"])
def test_our_own_scripts_are_clean(check, tmp_path, tasks):
    command = ["python", "-m", "rankwise.cluster.driver", "--", "torchrun", "--nnodes=2", "t.py"]
    request = script.SbatchSpec("a b", 8, Path("%j.out"), tmp_path, command, tasks)
    assert check(script.render(load_site("snellius-h100"), request)).cause == "healthy"


PIECES = ["#SBATCH ", "-N", "-n", "-o ", "--gres=gpu:", "--gpus=", "--ntasks-per-node=", "--gpus-per-task=", "0", "2"]
PIECES += ["\n", " ", "\\", "'", "$X", "X=", "\0", "/", "x" * 300, "srun ", "torchrun ", "python t.py", "<<E"]


@given(st.lists(st.sampled_from(PIECES), max_size=40))
def test_any_script_gets_a_verdict(pieces):
    assert diagnose_script("#!/bin/bash\n#SBATCH " + "".join(pieces)).cause in CAUSES
