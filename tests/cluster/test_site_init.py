"""`rankwise site init`, on clusters that have the rules of real sites."""

import dataclasses
import tomllib

import pytest

from rankwise import api
from rankwise.cli import main
from rankwise.sitecheck.rules import check_rules, read_rules
from rankwise.slurm import Partition, SlurmNode, client
from rankwise.slurm.limits import UserAccounts
from rankwise.slurm.parse import DAY, HOUR
from rankwise.slurm.script import SbatchSpec, render
from rankwise.slurm.site import load_site, validate_site
from rankwise.slurm.site_draft import Choices, Route, draft
from rankwise.slurm.survey import Survey

NO_PARTITION = 'if job.partition then return refuse("Do not name a partition") end\n'
NO_MEMORY = 'if job.min_mem_per_node then return refuse("Memory comes with the cores") end\n'
ROUTES_TO_URGENT = 'job.partition = "urgent"\n'
ONE_DAY = 'if job.time_limit > 24 * 60 then return refuse("Ask for a day at most") end\n'
EIGHT_CORES = """
    local gpus = tonumber((job.tres_per_node or "1"):match("%d+$"))
    if job.cpus_per_task > 8 * gpus then return refuse("Too many cores for each GPU") end
"""


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_starts(cluster, site, folder, **fields):
    """Run a job of this site, which shows more than that sbatch accepts it."""
    (folder / "job").write_text(
        render(site, SbatchSpec("a", fields.pop("ranks", 1), folder / "log", folder, ["true"], **fields))
    )
    assert cluster.wait(client.submit(folder / "job"), seconds=30) == "COMPLETED"


@pytest.mark.slurm
def test_init_drafts_a_site_that_the_cluster_accepts_and_overwrites_nothing(slurm, tmp_path, capsys):
    assert main(["site", "init"]) == 0
    site = load_site("site.toml")
    assert (site.partition, site.gres, site.gpus_per_node) == ("gpu", "gpu:a6000", 4)
    assert (site.cpus_per_gpu, site.memory_per_gpu, site.max_time) == (16, 65536, 5 * DAY)
    assert site.requeue
    (tmp_path / "job").write_text(render(site, SbatchSpec("all", 12, tmp_path / "log", tmp_path, ["true"])))
    client.check(tmp_path / "job")

    assert main(["site", "init", "--partition", "urgent"]) == 2
    assert load_site("site.toml") == site
    assert main(["site", "init", "--partition", "urgant", "--out", "other.toml"]) == 2
    assert "Did you mean urgent?" in capsys.readouterr().err
    assert main(["site", "init", "--partition", "urgent", "--out", "other.toml"]) == 0
    assert load_site("other.toml").max_time is None


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("lua", "differences"),
    [
        (NO_PARTITION, {"partition": None}),
        (NO_MEMORY, {"memory_per_gpu": None}),
        (NO_PARTITION + NO_MEMORY, {"partition": None, "memory_per_gpu": None}),
        (NO_PARTITION + ROUTES_TO_URGENT, {"partition": None, "max_time": None}),
        (ONE_DAY + EIGHT_CORES, {"max_time": DAY, "cpus_per_gpu": 8}),
        ('if job.requeue == 1 then return refuse("No requeue") end', {"requeue": False}),
        ('if (job.tres_per_node or ""):find("a6000") then return refuse("No types") end', {"gres": "gpu"}),
    ],
    ids=["partition", "memory", "both", "routed", "time-and-cores", "requeue", "type"],
)
def test_init_changes_only_what_the_submit_filter_refuses(slurm, lua, differences):
    plain = load_site(api.init_site("plain.toml"))
    slurm.set_filter(lua)
    assert load_site(api.init_site()) == plain.model_copy(update=differences)
    assert client.queue() == {}


@pytest.mark.slurm
def test_a_draft_that_no_change_saves_is_left_for_the_user_to_correct(slurm, tmp_path, capsys):
    slurm.set_filter('if not job.comment then return refuse("Name your project with --comment") end')
    assert main(["site", "init"]) == 2
    assert "Name your project with --comment" in capsys.readouterr().err
    assert main(["site", "check"]) == 2
    assert "FAILED   sbatch" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["site.toml"]
    with (tmp_path / "site.toml").open("a") as file:
        file.write('sbatch = ["--comment=mine"]\n')
    assert_starts(slurm, load_site("site.toml"), tmp_path)


@pytest.mark.slurm
def test_init_and_check_know_the_limits_of_accounts(slurm_with_accounting, tmp_path):
    """This is one test, so that only one of pytest's workers has to start the database for it."""
    cluster = slurm_with_accounting
    cluster.limit(MaxWall="20:00:00", MaxSubmitJobsPerUser=7)
    site = load_site(api.init_site("qos.toml"))
    assert (site.max_time, site.max_jobs) == (20 * HOUR, 7)
    assert site.requeue  # JobRequeue=0 is only a default
    assert (site.cpus_per_gpu, site.sbatch) == (8, ["--hint=nomultithread"])  # 32 cores with 64 threads
    assert_starts(cluster, site, tmp_path, ranks=4)

    # A partition's own QOS goes before the job's. This partition also allows only one of the user's accounts.
    cluster.limit("small", MaxWall="2-00:00:00", MaxTRESPerJob="cpu=16,mem=20G,gres/gpu=2")
    cluster.add_account("lab@gpu")
    cluster.add_partition("shared", "QoS=small", "AllowAccounts=lab@gpu")
    site = load_site(api.init_site("shared.toml", partition="shared"))
    assert (site.account, site.max_time, site.cpus_per_gpu, site.memory_per_gpu) == ("lab@gpu", 2 * DAY, 4, 10240)
    assert_starts(cluster, site, tmp_path, ranks=2)

    # sbatch accepts each of these sites, and their jobs would wait for ever.
    rules = read_rules()
    for change, fix in [
        ({"max_time": 3 * DAY}, 'max_time = "2-00:00:00"'),
        ({"account": None}, "account"),
        ({"cpus_per_gpu": 20}, "Lower cpus_per_gpu"),
        ({"memory_per_gpu": 30000}, "Lower memory_per_gpu"),
    ]:
        finding, _ = check_rules(site.model_copy(update=change), rules)
        assert "would never start" in finding.summary
        assert fix in finding.fix
    assert [finding.state for finding in check_rules(site, rules)] == ["ok", "ok"]

    cluster.set_filter("""
        local wanted = job.tres_per_node and "lab@gpu" or "lab"
        if job.account ~= wanted then return refuse("Wrong kind of account") end
    """)
    site = load_site(api.init_site("accounts.toml"))
    assert (site.account, site.for_cpu_jobs().account) == ("lab@gpu", "lab")
    assert_starts(cluster, site, tmp_path, cpu_only=True)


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
        "cpu": SlurmNode("", [], "", ["cpu"], cpus=16, memory_mib=4000, gpus={}),
    }
    survey = Survey(partitions, nodes, {"SelectTypeParameters": "CR_CORE_MEMORY"})
    cpu_route = None if partition else Route(survey.choose_partition("cpu"))
    return draft(survey, Choices(survey.choose_partition(partition), cpu_route=cpu_route))


def test_a_draft_describes_the_most_common_gpu_node():
    text = draft_for_mixed_cluster()
    assert "This file describes 2 of 3 nodes" in text
    assert "allows: lab" in text
    site = validate_site(tomllib.loads(text), "draft")
    assert (site.partition, site.gpu, site.gres) == ("mixed", "RTX A6000", "gpu:rtx_a6000")
    assert (site.gpus_per_node, site.cpus_per_gpu, site.memory_per_gpu) == (8, 4, 7 * 1024)
    assert (site.for_cpu_jobs().partition, site.for_cpu_jobs().max_time) == ("cpu", 3600)


def test_a_draft_for_a_partition_without_gpus():
    site = validate_site(tomllib.loads(draft_for_mixed_cluster("cpu")), "draft")
    assert (site.gpus_per_node, site.ranks_per_node, site.memory_per_gpu, site.max_time) == (0, 4, 1000, 3600)


@pytest.mark.parametrize(
    ("partition_qos", "job_qos", "flags", "hours", "source"),
    [
        ("", "", "", 50, "the account lab"),
        ("", "60:00:00", "", 60, "the QOS normal"),
        ("", "200:00:00", "", 100, "the partition gpu"),
        ("", "200:00:00", "PartitionTimeLimit", 200, "the QOS normal"),
        ("70:00:00", "60:00:00", "", 70, "the QOS own"),
        ("70:00:00", "60:00:00", "DenyOnLimit,OverPartQOS", 60, "the QOS normal"),
    ],
)
def test_the_first_limit_in_slurms_order_decides(partition_qos, job_qos, flags, hours, source):
    partition = Partition("gpu", True, True, 100 * HOUR, None, [], [], own_qos="own")
    association = {"Account": "lab", "Partition": "", "QOS": "normal,other", "MaxWall": "50:00:00"}
    qos = [{"Name": "own", "MaxWall": partition_qos}, {"Name": "normal", "MaxWall": job_qos, "Flags": flags}]
    accounts = UserAccounts("lab", [association], {row["Name"]: row for row in qos}, enforces_limits=True)
    limits = accounts.limits(partition, None, None)
    assert (limits.seconds, limits.seconds_source) == (hours * HOUR, source)
