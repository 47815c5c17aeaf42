import dataclasses
import tomllib

import pytest

from rankwise import slurm as client
from rankwise.cli import main
from rankwise.errors import UserError
from rankwise.slurm.script import SbatchSpec, render
from rankwise.slurm.site import load_site, packaged_sites, validate_site
from rankwise.slurm.site_init import draft

LEAST = 'partition = "gpu"\ngpus_per_node = 4\n'


def load(tmp_path, text):
    (tmp_path / "site.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_site(tmp_path / "site.toml")


@pytest.mark.parametrize("name", packaged_sites())
def test_show_prints_a_site_file(name, tmp_path, capsys):
    assert main(["site", "show", name]) == 0
    assert load(tmp_path, capsys.readouterr().out) == load_site(name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_editors_save_them(tmp_path, encoding):
    text = f'# café\n{LEAST}account = 1234\nsetup = """\na\nb\n"""\n[env]\nNCCL_IB_DISABLE = 1\n'
    site = load(tmp_path, text.replace("\n", "\r\n").encode(encoding))
    assert (site.account, site.setup, site.env) == ("1234", ["a\nb\n"], {"NCCL_IB_DISABLE": "1"})


@pytest.mark.parametrize(
    ("written", "kept"),
    {
        "gpu": "gpu",
        "gpu:4": "gpu",
        "gpu:a6000": "gpu:a6000",
        "gpu:a6000:1": "gpu:a6000",
        "gpu:3090": "gpu:3090",
    }.items(),
)
def test_gres_loses_its_count(tmp_path, written, kept):
    assert load(tmp_path, f'{LEAST}gres = "{written}"').gres == kept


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
        ('sbatch = ["--exclusive -N2"]', "has -N, which rankwise decides; use --ranks"),
        ('sbatch = "--no-requeue"', "use the key requeue"),
        ("ranks_per_node = 2", "is for gpus_per_node=0"),
        ('[env]\n"A B" = "c"', "should be a variable's name"),
        ('[env]\nA = "b"\nmax_time = "1h"', "max_time stands below [env]"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(UserError) as refusal:
        load(tmp_path, LEAST + line)
    assert message in str(refusal.value) and "site.toml" in str(refusal.value)


def test_missing_keys_and_sites(tmp_path):
    with pytest.raises(UserError, match=r"partition is missing.*\n.*gpus_per_node is missing"):
        load(tmp_path, "")
    with pytest.raises(UserError, match="Did you mean snellius-h100"):
        load_site("snellius_h100")


@pytest.mark.slurm
def test_init_drafts_a_site_that_the_cluster_accepts_and_overwrites_nothing(slurm, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["site", "init"]) == 0
    site = load_site("site.toml")
    assert (site.partition, site.gres, site.gpus_per_node, site.cpus_per_gpu) == ("gpu", "gpu:a6000", 4, 16)
    assert (site.memory_per_gpu, site.max_time, site.requeue) == (65536, 5 * 86400, True)
    (tmp_path / "job").write_text(render(site, SbatchSpec("all", 12, tmp_path / "log", tmp_path, ["true"])))
    client.check(tmp_path / "job")

    assert main(["site", "init", "--partition", "urgent"]) == 2
    assert load_site("site.toml") == site
    assert main(["site", "init", "--partition", "urgant", "--out", "other.toml"]) == 2
    assert "Did you mean urgent?" in capsys.readouterr().err
    assert main(["site", "init", "--partition", "urgent", "--out", "other.toml"]) == 0
    assert load_site("other.toml").max_time is None


def test_a_draft_for_mixed_nodes_and_for_none_with_gpus():
    cpu = client.Partition("cpu", True, True, 3600, None, [], [])
    partitions = {"cpu": cpu, "mixed": client.Partition("mixed", False, True, None, 2000, ["lab"], [])}
    node = client.SlurmNode("", ["IDLE"], "", ["mixed"], 32, 500_000, {"rtx_a6000": 8})
    nodes = [node, node, dataclasses.replace(node, gpus={"": 2}), client.SlurmNode("", [], "", ["cpu"], 16, 1, {})]
    facts = partitions, dict(enumerate(nodes)), {"JobRequeue": "0", "SelectTypeParameters": "CR_CORE_MEMORY"}

    text = draft(*facts)
    site = validate_site(tomllib.loads(text), "draft")
    assert (site.partition, site.cpu_partition, site.gpu, site.gres) == ("mixed", "cpu", "RTX A6000", "gpu:rtx_a6000")
    assert (site.gpus_per_node, site.cpus_per_gpu, site.memory_per_gpu, site.requeue) == (8, 4, 7 * 1024, False)
    assert "This describes 2 of 3" in text and "allows: lab" in text

    site = validate_site(tomllib.loads(draft(*facts, "cpu")), "draft")
    assert (site.gpus_per_node, site.ranks_per_node, site.memory_per_gpu, site.max_time) == (0, 4, None, 3600)
