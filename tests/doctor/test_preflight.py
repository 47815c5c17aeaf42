"""What `doctor SCRIPT` and `submit` find on the login node, and what they must leave alone."""

import os
import subprocess
import sys
import venv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise import api
from rankwise.doctor.preflight.commands import expand, read_commands
from rankwise.doctor.preflight.continuations import find_broken_continuations

FILES = {
    "ok.py": "import json\nopen('ran', 'w')\ntry:\n    import absent\nexcept ImportError:\n    pass\n",
    "needs.py": "import json\nimport absent\n",
    "late.py": "import json\njson.dumps(1)\nimport absent\n",
    "patched.py": "import sys\nsys.path.append('lib')\nimport absent\n",
    "broken.py": "print('a'\n",
    "deep.py": "from pkg import part\n",
    "typo.py": "import pkg.prat\n",
    "spaces.py": "from lib.inner.thing import value\n",
    "pkg/__init__.py": "open('ran', 'w')\n",
    "pkg/part.py": "from . import other\n",
    "pkg/other.py": "import absent\n",
    "lib/absent.py": "",
    "lib/inner/thing.py": "value = 1\n",
    "hooked/sitecustomize.py": "open('ran', 'w')\n",
    "four.yaml": "distributed_type: MULTI_GPU\nnum_processes: 4\n",
    "setup.sh": "touch ran\n",
    "inner.sh": "touch ran\ntorchrun --nproc_per_node 4 ok.py\n",
    "wrapper/python": "#!/bin/sh\ntouch ran\n",
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    venv.create(folder / "env", symlinks=True)
    venv.create(folder / "conda/envs/lab", symlinks=True)
    (folder / "conda/etc/profile.d").mkdir(parents=True)
    (folder / "conda/etc/profile.d/conda.sh").touch()
    for launcher in ("torchrun", "accelerate", "deepspeed"):
        (folder / "env/bin" / launcher).write_text(f"#!{folder}/env/bin/python\nopen('ran', 'w')\n")
        (folder / "env/bin" / launcher).chmod(0o755)
    (folder / "wrapper/python").chmod(0o755)
    return folder


@pytest.fixture
def project(files, monkeypatch):
    monkeypatch.chdir(files)
    monkeypatch.setenv("PATH", f"{files}/env/bin:{os.defpath}")
    monkeypatch.setenv("HF_HOME", str(files))
    for name in ("PYTHONPATH", "LMOD_CMD"):
        monkeypatch.delenv(name, raising=False)
    yield files
    assert not (files / "ran").exists()
    assert not list(files.glob("*/__pycache__"))


def check(project, body):
    (project / "job.sbatch").write_text(f"#!/bin/bash\n#SBATCH --gres=gpu:2\n{body}")
    return api.doctor(project / "job.sbatch")


@pytest.mark.parametrize(
    ("body", "cause", "said"),
    [
        ("python ok.py \\\n  --a 1\n  --b 2", "script-error", "Line 4 does not end in a backslash"),
        ("python ok.py \\ \n  --a 1", "script-error", "Line 3 has a space after"),
        ("python ok.py \\ # why\n  --a 1", "script-error", "Line 3 has a comment after"),
        ("python ok.py \\\n  # --a 1 \\\n  --b 2", "script-error", "Line 3 is followed by a comment"),
        ("python ok.py \\\n\n  --b 2", "script-error", "an empty line"),
        ("python ok.py\n  --b 2 \\", "script-error", "without --b"),
        ("python ok.py --a 1\\\n--b 2", "script-error", "no space before"),
        ("if true; then\n python ok.py\n  optim.lr=3\nfi", "script-error", "without optim.lr=3"),
        ("mkdir -p logs\nsrun -n 1 --label python -u gone.py", "missing-file", "gone.py"),
        ('F=gone\ncd "$SLURM_SUBMIT_DIR"\ntorchrun --nproc-per-node 2 "${F}.py" | tee log', "missing-file", "gone.py"),
        ("cd lib && python ok.py", "missing-file", "ok.py"),
        ("cd gone || exit 1", "missing-file", "folder gone"),
        ("source gone/bin/activate", "missing-file", "gone/bin/activate"),
        ("for seed in 1 2; do bash gone.sh $seed; done", "missing-file", "gone.sh"),
        ("accelerate launch --config_file gone.yaml ok.py", "missing-file", "gone.yaml"),
        ("trochrun ok.py", "environment", "trochrun"),
        ("python needs.py", "environment", "Line 2 of needs.py imports absent"),
        ("deepspeed deep.py", "environment", "Line 1 of other.py imports absent"),
        ("python -m pkg.part", "environment", "other.py imports absent"),
        ("python -m gone", "environment", "the module gone"),
        ("python typo.py", "environment", "pkg.prat"),
        ("source conda/etc/profile.d/conda.sh\nconda activate lab\npython needs.py", "environment", "lab/bin/python"),
        ("python broken.py", "user-exception", "Line 1 of broken.py"),
        ("accelerate launch --multi_gpu --num_processes 4 ok.py", "task-count-mismatch", "4 processes"),
        ("accelerate launch --config_file four.yaml ok.py", "task-count-mismatch", "4 processes"),
        ("deepspeed --include localhost:0,1,2 ok.py", "task-count-mismatch", "3 processes"),
        ("srun bash inner.sh", "task-count-mismatch", "4 processes"),
    ],
)
def test_a_sure_mistake_is_named(project, body, cause, said):
    found = check(project, body)
    assert found.cause == cause
    assert said in found.summary


@pytest.mark.parametrize(
    ("body", "suspect"),
    [
        ("python /only-on-nodes/train.py", "missing-file"),
        ("python ok.py\npython gone.py", "missing-file"),
        ("#SBATCH --dependency=afterok:1\npython gone.py", "missing-file"),
        ("python ok.py --train_file gone.jsonl", "missing-file"),
        ("python late.py", "environment"),
        ("source setup.sh\nsource env/bin/activate\npython needs.py", "environment"),
        ("site-program --now", "environment"),
        ("python ok.py --a 1 \\\necho done", "script-error"),
    ],
)
def test_a_doubt_is_only_a_suspect(project, body, suspect):
    found = check(project, body)
    assert (found.cause, found.suspects) == ("unknown", [suspect])


@pytest.mark.parametrize(
    "body",
    [
        "nvidia-smi\nX=$(touch ran) python ok.py \\\n  --out new.json `touch ran` > ran",
        'ARGS=(\n  --a 1  # it\'s fine\n  --b 2\n)\nMORE="\n  --c 3\n"\npython ok.py $MORE "${ARGS[@]}"',
        "case $1 in\n  --fast|-f) python gone.py;;\n  --slow)\n ls;;\nesac",
        "cat <<END\n--help\nEND\nexit\npython gone.py\n--notes",
        "if [ -f gone.py ]; then python gone.py; fi\n[ -d gone ] && cd gone",
        "[[ -f gone.py && -f b ]] && {\n python gone.py\n}",
        "source gone/bin/activate || true",
        "unused() {\n  python gone.py\n}\nfunction python {\n  ls\n}\npython gone.py",
        "cat > made.py <<END\nEND\npython made.py",
        "git clone https://example.org/repo\ncd repo\npython train.py",
        "mkdir -p work\ncd work\npython ../ok.py",
        "cd $TMPDIR\npython gone.py",
        'cd "$(dirname "$0")"\npython gone.py',
        "(cd lib; python absent.py)\npython ok.py",
        "F=gone.py\nif true; then F=ok.py; fi\npython $F",
        "python patched.py",
        "python spaces.py",
        "export PYTHONPATH=$PWD/lib:$PYTHONPATH\npython needs.py",
        "env PYTHONPATH=lib python needs.py",
        "export PYTHONPATH=$SOMEWHERE\npython needs.py",
        "PYTHONPATH=hooked python needs.py",
        "pip install absent-package\npython needs.py",
        "source setup.sh\npython needs.py",
        "module load anything\npython needs.py",
        "conda activate elsewhere\npython needs.py",
        "wrapper/python needs.py",
        "srun --container-image=a.sqsh -n1 python /workspace/train.py",
        "accelerate launch --config_file four.yaml --num_processes 2 ok.py --num_processes 8",
    ],
)
def test_a_script_that_may_be_good_is_left_alone(project, body):
    assert check(project, body).cause == "healthy"


def test_the_real_lmod_knows_the_modules_and_what_they_add(project, lmod, tmp_path):
    (tmp_path / "extra.lua").write_text(f'prepend_path("PYTHONPATH", "{project}/lib")\n')
    start = "\n".join([*lmod, "module purge", f"module use {tmp_path}\n"])
    assert check(project, start + "ml tool extra\npython needs.py").cause == "healthy"
    assert "imports absent" in check(project, start + "module load tool/1.0\npython needs.py").summary
    found = check(project, start + "module load tool/2.0\npython needs.py")
    assert (found.cause, found.evidence) == ("environment", ["line 7: module load tool/2.0"])
    assert check(project, start + "source setup.sh\nmodule load tool/2.0").cause == "unknown"


def submit(project, command, site_lines="", **options):
    (project / "site.toml").write_text(f"gpus_per_node = 4\ncpus_per_gpu = 1\n{site_lines}\n")
    queueing = api.Queueing(project / "site.toml", dry_run=True)
    return api.submit(command.split(), out=project / "run", queueing=queueing, **options).script


@pytest.mark.parametrize(
    ("command", "said"),
    [("torchrun gone.py", "gone.py"), ("python needs.py", "imports absent"), ("bash inner.sh", "--ranks")],
)
def test_submit_refuses_a_sure_mistake_unless_it_is_told_not_to_check(project, command, said):
    with pytest.raises(api.UserError, match=said):
        submit(project, command)
    assert submit(project, command, check=False)


def test_submit_follows_the_site_and_only_warns_of_a_doubt(project, caplog):
    assert submit(project, "python needs.py", 'env = { PYTHONPATH = "lib" }')
    assert submit(project, "python needs.py", f'python = ["env", "{sys.executable}"]')
    assert submit(project, "bash inner.sh", ranks=4)
    assert not caplog.text
    assert submit(project, "python late.py")
    assert "imports absent" in caplog.text
    with pytest.raises(api.UserError, match="the site's setup, line 1"):
        submit(project, "python ok.py", 'setup = ["source gone/bin/activate"]')


PIECES = ["a", " ", "'", '"', "\\", "\\\n", "$A", "${B}", "$C", "#", "=", "-"]


@given(st.lists(st.sampled_from(PIECES), max_size=8))
def test_words_are_expanded_as_bash_does(pieces):
    text = "printf '%s|' first " + "".join(pieces) + " last"
    variables = {"A": "x  y", "B": ""}
    commands = read_commands(text)
    expanded = [expand(word, variables) for command in commands for word in command.words[2:]]
    if len(commands) == 1 and None not in expanded:
        printed = subprocess.check_output(["/bin/bash", "--norc", "-c", text], env=variables, text=True)
        assert printed == "".join(f"{word}|" for words in expanded for word in words)


@given(st.lists(st.sampled_from([*PIECES, "\n", "--x", "a.py", "(", ")", "{", "}", "&&", "|", "if", "<<a", "$("])))
def test_any_text_can_be_read(pieces):
    text = "".join(pieces)
    lines = text.split("\n")
    assert all(1 <= number <= len(lines) for number, _ in find_broken_continuations(read_commands(text), lines))
