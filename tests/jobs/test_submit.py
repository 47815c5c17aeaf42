"""What `--site` makes of a command, before Slurm sees it."""

import re
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise import api
from rankwise.core.files import append_jsonl
from rankwise.jobs import launchers
from rankwise.jobs.deadline import margin
from rankwise.store.run import RunFolder
from tests.stored_events import add_event
from tests.tiny import rankwise, train_words, write_corpus

DRY = api.Queueing("snellius-h100", dry_run=True)


@pytest.fixture(autouse=True)
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))  # accelerate's default config is there
    (tmp_path / "a.py").touch()


def directives(script):
    return dict(re.findall(r"(?m)^#SBATCH --([\w-]+)=?(.*)", script))


def test_the_script_of_llama3_1b_for_64_nodes_of_snellius(tmp_path, monkeypatch):
    api.tokenize(write_corpus(tmp_path / "text.jsonl", 4000), tokenizer="bytes", out=tmp_path / "tokens")
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=2**40))
    monkeypatch.chdir(tmp_path)
    script = api.submit_training("llama3-1b", {"data.path": "tokens"}, out="run", queueing=DRY, ranks=256).script
    assert directives(script) == {
        "job-name": "run",
        "partition": "gpu_h100",
        "nodes": "64",
        "ntasks-per-node": "1",
        "gpus-per-node": "4",
        "cpus-per-task": "64",
        "mem": "720G",
        "time": "5-00:00:00",
        "signal": "B:USR1@60",
        "chdir": str(tmp_path),
        "output": f"{tmp_path}/run/logs/slurm-%j.log",
        "open-mode": "append",
        "requeue": "",
    }
    assert shlex.split(script.rpartition("srun ")[2])[-4:] == ["train", "--out", str(tmp_path / "run"), "--ranks=256"]
    assert len(script.splitlines()) < 32
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert not (tmp_path / "run").exists()


def test_the_checks_need_no_torch_and_the_flags_reach_the_job(tokens, tmp_path):
    words = train_words(tokens, tmp_path / "run", "--site", "snellius-a100", "--dry-run", "--time", "2h")
    done = rankwise(*words, "--stall-after", 90, program=(sys.executable, "-X", "importtime", "-m", "rankwise"))
    assert not re.search(r"(?m)\| +torch$", done.err)
    assert (directives(done.out)["time"], done.out.split()[-1]) == ("02:00:00", "--stall-after=90")
    assert "Add --site" in rankwise(*train_words(tokens, tmp_path, "--dry-run"), status=2).err


@pytest.mark.parametrize(
    ("given", "fitted", "tasks"),
    [
        ("torchrun --standalone --nproc_per_node 2 a.py --nnodes 1", "torchrun a.py --nnodes 1", "per-node"),
        ("torchrun --nnodes=1 --max-restarts 2 -m pkg -x", "torchrun --max-restarts 2 -m pkg -x", "per-node"),
        ("uv run torchrun --rdzv-endpoint localhost:29500 a.py", "uv run torchrun a.py", "per-node"),
        ("python lightning.py --launcher torchrun", None, "per-gpu"),
        ("python -u spawning.py", None, "per-node"),
        ("bash go.sh", None, "per-node"),
        ("bash -c 'cd x && torchrun a.py'", None, "per-node"),
    ],
)
def test_a_command_gets_the_tasks_that_suit_it(given, fitted, tasks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lightning.py").write_text("# do not use torchrun here\ntrainer.fit(model)")
    (tmp_path / "spawning.py").write_text("mp.spawn(main, nprocs=4)")
    (tmp_path / "go.sh").write_text("cd x\ntorchrun a.py")
    assert launchers.adapt_command(shlex.split(given), 2, 4, None) == (shlex.split(fitted or given), tasks)


@given(st.lists(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]), max_size=6), max_size=4))
def test_a_scripts_own_arguments_are_never_touched(words):
    assert launchers.adapt_command(["torchrun", "--nnodes", "1", "a.py", *words], 1, 1, None)[0] == [
        "torchrun",
        "a.py",
        *words,
    ]


@pytest.mark.parametrize(
    ("command", "nodes", "gpus"),
    [
        ("accelerate launch --multi_gpu --num_processes 4 a.py --num_processes 2", "1", "4"),
        ("accelerate launch --config_file eight.yaml a.py", "2", "4"),
        ("accelerate launch a.py", "1", "1"),
        ("deepspeed --num_gpus=2 a.py --deepspeed ds.json", "1", "2"),
        ("deepspeed --num_nodes 2 --num_gpus 4 a.py", "2", "4"),
        ("deepspeed --include localhost:2,3 a.py", "1", "2"),
    ],
)
def test_accelerate_and_deepspeed_get_a_gpu_for_each_process(command, nodes, gpus, tmp_path):
    (tmp_path / "eight.yaml").write_text("distributed_type: FSDP\r\nnum_processes: 8\r\n")
    asked = directives(api.submit(command.split(), out="run", queueing=DRY).script)
    assert (asked["nodes"], asked["gpus-per-node"], asked["ntasks-per-node"]) == (nodes, gpus, "1")


@pytest.mark.parametrize(
    ("given", "nodes", "ranks_per_node", "present", "absent"),
    [
        ("accelerate launch a.py", 2, 1, "--multi_gpu --num_machines=2 --machine_rank=1", ""),
        ("accelerate launch --use_fsdp --machine_rank 0 a.py", 2, 4, "--use_fsdp --num_processes=8", "--multi_gpu 0"),
        ("accelerate launch --multi_gpu --gpu_ids 2,3 a.py", 1, 1, "--main_process_port=7", "--multi_gpu 2,3"),
        ("deepspeed --num_gpus=2 a.py --num_nodes", 1, 2, "--master_port=7 --num_nodes", "--num_gpus=2"),
        ("deepspeed -H mine a.py", 2, 4, "--no_ssh --node_rank=1 --master_addr=first --hostfile=hostfile", "mine"),
    ],
)
def test_each_node_gets_its_own_flags(given, nodes, ranks_per_node, present, absent):
    fitted, _ = launchers.adapt_command(given.split(), nodes, ranks_per_node, None)
    words = set(launchers.fill_in_node_flags(fitted, {"NODE_RANK": "1", "MASTER_ADDR": "first", "MASTER_PORT": "7"}))
    assert words.issuperset(present.split())
    assert words.isdisjoint(absent.split())


def test_torchruns_own_count_is_the_default(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=4", "a.py"]
    assert directives(api.submit(command, out=tmp_path, queueing=DRY).script)["nodes"] == "2"


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["srun", "python", "a.py"], "starts its own tasks"),
        (["bash", "-c", "cd x; torchrun --standalone a.py"], "would train by itself"),
        (["python", "a.py", "--wandb_key", "0123456789abcdef" * 2], "--wandb_key"),
        (["bash", "-c", "accelerate launch a.py"], "would train by itself"),
        (["env", "WANDB_API_KEY=0123456789abcdef0123", "python"], "WANDB_API_KEY"),
        (["python", "a.py", "--login", "in-the-environment"], "MY_TOKEN"),
    ],
)
def test_a_command_that_cannot_be_submitted_as_it_is(command, said, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "in-the-environment")
    with pytest.raises(api.UserError, match=said) as refusal:
        api.submit(command, out=tmp_path, queueing=DRY, ranks=8)
    assert "0123456789" not in str(refusal.value)


def test_words_about_tokens_are_no_secrets(tmp_path):
    command = ["env", "TOKENIZERS_PARALLELISM=false", "python", "a.py", "--eos-token=<|endoftext|>", "--max_tokens=9"]
    assert "--max_tokens=9" in api.submit(command, out=tmp_path, queueing=DRY).script


def test_the_margin_before_the_time_limit_follows_the_measured_save(tmp_path):
    run = RunFolder(tmp_path)
    assert margin(run) == 300
    add_event(run.path, "checkpoint", step=5, seconds=200)
    append_jsonl(run.metrics_file, {"step": 5, "tokens": 5000, "tokens_per_s": 100})
    assert margin(run) == 60 + 3 * 200 + 2 * 10
