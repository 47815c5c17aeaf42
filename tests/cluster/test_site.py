"""Site files, and `rankwise site show`."""

import pytest

from rankwise.cli import main
from rankwise.errors import UserError
from rankwise.slurm.site import load_site, packaged_sites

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
        ("max_jobs = 0", "max_jobs=0: it should be greater than 0"),
        ('srun = ["--mpi=pmix -n4"]', "has -n, which rankwise sets itself; use --ranks"),
        ('srun = "srun --mpi=pmix"', "should have only the options"),
        ('srun = "--comment=\'a"', "has a quote that is not closed"),
        ('python = ["uv run python"]', "one word in each string"),
        ('cpu = "rome"', "cpu should be a table"),
        ("[cpu]\nacount = 1", "unknown key cpu.acount. Did you mean account?"),
        ('[cpu]\nsetup = "a"', "setup is below [cpu]"),
        ('[cpu]\nsbatch = "-p a"', "has -p, which rankwise sets itself"),
        ("[cpu]\nmemory = 16", "16 MiB. Write its unit"),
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


def test_a_command_may_be_one_string_or_a_list(tmp_path):
    as_text = load(tmp_path, REQUIRED_KEYS + "python = \"uv run '/a b/python'\"\nsrun = \"--comment 'a b' -l\"")
    as_list = load(
        tmp_path, REQUIRED_KEYS + 'python = ["uv", "run", "/a b/python"]\nsrun = ["--comment", "\'a b\' -l"]'
    )
    assert as_text.python == as_list.python == ["uv", "run", "/a b/python"]
    assert as_text.srun_words() == as_list.srun_words() == ["--comment", "a b", "-l"]


def test_a_key_added_to_a_shown_site_counts_for_all_jobs(tmp_path):
    site = load(tmp_path, REQUIRED_KEYS + '[cpu]\nqos = ""\nsbatch = []\nmax_time = "1h"\nmemory = "8G"')
    assert load(tmp_path, site.to_toml()) == site
    assert load(tmp_path, site.to_toml() + 'account = "mine"').account == "mine"


@pytest.mark.parametrize("words", ["show a --out b", "check --partition a", "init --json", "check a --nodes 0"])
def test_a_wrong_flag_is_named(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text(REQUIRED_KEYS)
    assert main(["site", *words.split()]) == 2
    (flag,) = [word for word in words.split() if word.startswith("--")]
    assert flag in capsys.readouterr().err
