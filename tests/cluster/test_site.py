"""Site files, and `rankwise site`."""

import dataclasses
import tomllib

import pytest

from rankwise.cli import main
from rankwise.errors import UserError
from rankwise.slurm import Partition, SlurmNode, client
from rankwise.slurm.script import SbatchSpec, render
from rankwise.slurm.site import load_site, packaged_sites, validate_site
from rankwise.slurm.site_init import draft

REQUIRED_KEYS = 'partition = "gpu"\ngpus_per_node = 4\n'


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "site.toml").write_bytes(text.encode(encoding))
    return load_site(tmp_path / "site.toml")


@pytest.mark.parametrize("name", packaged_sites())
def test_show_prints_a_site_file(name, tmp_path, capsys):
    assert main(["site", "show", name]) == 0
    assert load(tmp_path, capsys.readouterr().out) == load_site(name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_editors_save_them(tmp_path, encoding):
    text = f'# café\n{REQUIRED_KEYS}account = 1234\nsetup = """\na\nb\n"""\n[env]\nNCCL_IB_DISABLE = 1\n'
    site = load(tmp_path, text.replace("\n", "\r\n"), encoding)
    assert site.account == "1234"
    assert site.setup == ["a\nb\n"]
    assert site.env == {"NCCL_IB_DISABLE": "1"}


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ("gpu", "gpu"),
        ("gpu:4", "gpu"),
        ("gpu:a6000", "gpu:a6000"),
        ("gpu:a6000:1", "gpu:a6000"),
        ("gpu:3090", "gpu:3090"),
    ],
)
def test_gres_loses_its_count(tmp_path, written, kept):
    assert load(tmp_path, f'{REQUIRED_KEYS}gres = "{written}"').gres == kept


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gpu_per_node = 4", "unknown key gpu_per_node. Did you mean gpus_per_node?"),
        ('max_time = "long"', "max_time='long': it should be a time such as"),
        ("max_time = 0", "max_time=0: it should be greater than 0"),
        ("max_time = 120:00:00", "times and sizes in quotes"),
        ("memory_per_gpu = 120", "120 MiB. Write its unit"),
        ('memory_per_gpu = "lots"', "should be a size such as"),
        ("cpus_per_gpu = true", "cpus_per_gpu=True: it should be a number"),
        ('gres = "a100"', "should be gpu or gpu:TYPE"),
        ('account = "a\\n#SBATCH -x"', "should be a name"),
        ('scratch = "tmp"', "should be an absolute path"),
        ('sbatch = ["--exclusive\\nrm x"]', "should be one line"),
        ('sbatch = ["--exclusive -N2"]', "has -N, which rankwise sets itself; use --ranks"),
        ('sbatch = "--no-requeue"', "use the key requeue"),
        ("ranks_per_node = 2", "is only for gpus_per_node=0"),
        ('[env]\n"A B" = "c"', "should be a variable's name"),
        ('[env]\nA = "b"\nmax_time = "1h"', "max_time is below [env]"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(UserError) as refusal:
        load(tmp_path, REQUIRED_KEYS + line)
    assert message in str(refusal.value)
    assert "site.toml" in str(refusal.value)


def test_missing_keys_and_sites(tmp_path):
    with pytest.raises(UserError, match="gpus_per_node is missing"):
        load(tmp_path, "")
    with pytest.raises(UserError, match="Did you mean snellius-h100"):
        load_site("snellius_h100")


@pytest.mark.slurm
def test_init_drafts_a_site_that_the_cluster_accepts_and_overwrites_nothing(slurm, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["site", "init"]) == 0
    site = load_site("site.toml")
    assert site.partition == "gpu"
    assert site.gres == "gpu:a6000"
    assert site.gpus_per_node == 4
    assert site.cpus_per_gpu == 16
    assert site.memory_per_gpu == 65536
    assert site.max_time == 5 * 86400
    assert site.requeue
    (tmp_path / "job").write_text(render(site, SbatchSpec("all", 12, tmp_path / "log", tmp_path, ["true"])))
    client.check(tmp_path / "job")

    assert main(["site", "init", "--partition", "urgent"]) == 2
    assert load_site("site.toml") == site
    assert main(["site", "init", "--partition", "urgant", "--out", "other.toml"]) == 2
    assert "Did you mean urgent?" in capsys.readouterr().err
    assert main(["site", "init", "--partition", "urgent", "--out", "other.toml"]) == 0
    assert load_site("other.toml").max_time is None


def draft_for_mixed_cluster(partition=None):
    """Draft a site for a cluster with a default CPU partition, and a GPU partition with two types of node."""
    partitions = {
        "cpu": Partition("cpu", True, True, 3600, max_memory_per_cpu_mib=None, accounts=[], qos=[]),
        "mixed": Partition("mixed", False, True, None, max_memory_per_cpu_mib=2000, accounts=["lab"], qos=[]),
    }
    large = SlurmNode("", ["IDLE"], "", ["mixed"], cpus=32, memory_mib=500_000, gpus={"rtx_a6000": 8})
    nodes = {
        "large1": large,
        "large2": large,
        "small": dataclasses.replace(large, gpus={"": 2}),
        "cpu": SlurmNode("", [], "", ["cpu"], cpus=16, memory_mib=1, gpus={}),
    }
    settings = {"JobRequeue": "0", "SelectTypeParameters": "CR_CORE_MEMORY"}
    return draft(partitions, nodes, settings, partition)


def test_a_draft_describes_the_most_common_gpu_node():
    text = draft_for_mixed_cluster()
    assert "This file describes 2 of 3 nodes" in text
    assert "allows: lab" in text
    site = validate_site(tomllib.loads(text), "draft")
    assert site.partition == "mixed"
    assert site.cpu_partition == "cpu"
    assert site.gpu == "RTX A6000"
    assert site.gres == "gpu:rtx_a6000"
    assert site.gpus_per_node == 8
    assert site.cpus_per_gpu == 4
    assert site.memory_per_gpu == 7 * 1024
    assert not site.requeue


def test_a_draft_for_a_partition_without_gpus():
    site = validate_site(tomllib.loads(draft_for_mixed_cluster("cpu")), "draft")
    assert site.gpus_per_node == 0
    assert site.ranks_per_node == 4
    assert site.memory_per_gpu is None
    assert site.max_time == 3600
