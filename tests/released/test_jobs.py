"""The jobs that each release left in Slurm's queue, and those that failed under it.

These tests outlive any rearrangement, so they use only the public interface and the stored files, and no wording.
"""

import json
import os
import re
from pathlib import Path

import pytest
import torch

from rankwise import api
from tests.released.packing import unpack
from tests.released.record_jobs import FITTING, TOKENIZING, TRAINING, drain, set_partition
from tests.slurm import Cluster, slurm, slurm_cluster  # noqa: F401

RELEASES = sorted(Path(__file__).with_name("jobs").glob("[0-9]*"))
RUNS = ["run", pytest.param("run-on-slurm", marks=pytest.mark.slurm), "watched"]
FITS = [pytest.param(name, marks=pytest.mark.slurm) for name in ("lens-with-ending", "lens-without-ending")]
TOKENS = pytest.param("tokens", marks=pytest.mark.slurm)


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    """What the release found. Its files are in the working folder."""
    unpack(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def failed(name, expected, request):
    """That folder. If it names jobs, there is a Slurm to ask, which has forgotten them."""
    if request.node.get_closest_marker("slurm"):
        request.getfixturevalue("slurm")
    return Path("failed", name)


def tokens_in(folder, side):
    return b"".join(path.read_bytes() for path in sorted(Path(folder).glob(f"{side}-*.npy")))


def assert_as_if_tokenized_here(folder):
    api.tokenize("text.jsonl", out="fresh-tokens", **TOKENIZING)
    assert api.inspect(folder).counts == api.inspect("fresh-tokens").counts
    assert tokens_in(folder, "train") == tokens_in("fresh-tokens", "train")
    assert tokens_in(folder, "val") == tokens_in("fresh-tokens", "val")


def fit(folder, **options):
    return api.lens.fit("model", "text.jsonl", folder, api.lens.Options(**FITTING | options))


def matrix(lens):
    return api.lens.load(lens, "model", device="cpu").matrices[0].float()


def assert_same_matrix(one, other):
    torch.testing.assert_close(one, other, rtol=0.01, atol=1e-4)  # a lens is stored in bf16


def queue_again(cluster, queue):
    """Each job gets the id that its folder knows it by, as if it had been waiting all along."""
    last = queue[0]["id"] - 1
    for job in queue:
        while last + 1 < job["id"]:
            last = int(cluster.submit("true"))
        after = [f"--dependency={dependency}" for dependency in job["after"]]
        last = int(cluster.run("sbatch", "--parsable", *after, job["script"]))
        assert last == job["id"]


@pytest.mark.slow
@pytest.mark.slurm
def test_the_jobs_that_were_waiting_run_to_their_end(expected, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH", "SRUN"))]:
        monkeypatch.delenv(name)
    with Cluster(f"FirstJobId={expected['queue'][0]['id']}") as cluster:
        monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
        set_partition(cluster, "DOWN")
        queue_again(cluster, expected["queue"])
        assert [each.state for each in api.status("queued")] == ["queued"] * 6
        set_partition(cluster, "UP")
        drain(cluster)

        logs = "".join(f"\n{log}:\n{log.read_text()}" for log in Path("queued").glob("**/logs/*.log"))
        endings = cluster.run("squeue", "--noheader", "--states=all", "--format=%T").split()
        assert set(endings) == {"COMPLETED"}, logs

        (run,) = api.status("queued/run")
        assert run.state == "finished"
        assert run.step == TRAINING["train.steps"]
        assert run.attempts == ["finished"]
        score = json.loads(Path("queued/run/scores.jsonl").read_text().splitlines()[-1])
        assert score["step"] == run.step
        assert 0 <= score["metrics"]["acc"] <= 1

        ranking = api.ranking("queued/sweep")
        assert ranking.state == "finished"
        assert [trial.values["optim.lr"] for trial in ranking.trials] == [1e-2, 1e-4]

        assert api.status("queued/program")[0].state == "finished"
        assert sorted(Path("places.txt").read_text().splitlines()) == ["0 of 2", "1 of 2"]

        assert api.status("queued/tokens")[0].state == "finished"
        assert_as_if_tokenized_here("queued/tokens")

        assert api.status("queued/lens")[0].state == "finished"
        assert_same_matrix(matrix("queued/lens/lens-bf16.pt"), matrix(fit("fresh-lens").path))


@pytest.mark.parametrize("name", [*RUNS, *FITS, TOKENS])
def test_what_failed_keeps_its_state_and_its_cause(name, failed, expected):
    (status,), verdict, then = api.status(failed), api.doctor(failed), expected["failed"][name]
    assert status.state == then["state"]
    assert status.step == then["step"]
    assert status.attempts == then["attempts"]
    assert verdict.cause == then["cause"]
    assert verdict.rank == then["rank"]


@pytest.mark.parametrize("name", RUNS)
def test_the_report_of_a_failed_run_has_its_state_and_its_cause(name, failed, expected):
    page = api.report(failed.rename("moved")).read_text()  # or the folder's name would pass for its state
    shown = re.sub(r"(?s)<(style|script)\b.*?</\1>|<.*?>", " ", page)
    assert expected["failed"][name]["state"] in shown
    assert expected["failed"][name]["cause"] in shown


@pytest.mark.parametrize("name", FITS)
def test_the_same_command_finishes_a_fit(failed):
    fitted = fit(failed, ranks=2)
    assert fitted.prompts == FITTING["num_prompts"]
    assert api.status(failed)[0].state == "finished"
    assert_same_matrix(matrix(fitted.path), matrix(fit("fresh-lens").path))


@pytest.mark.parametrize("name", FITS)
def test_a_fit_does_not_compute_its_saved_prompts_again(failed):
    """A mark on the saved sums shows in the lens."""
    for shard in ("shard-0", "shard-1"):
        saved = torch.load(path := failed / shard / "fit-checkpoint-fp32.pt")
        saved["jacobian_sum"][0] += 30
        torch.save(saved, path)
    marked = matrix(fit("fresh-lens").path) + 2 * 30 / FITTING["num_prompts"]
    assert_same_matrix(matrix(fit(failed, ranks=2).path), marked)


@pytest.mark.parametrize("name", [TOKENS])
def test_the_same_command_finishes_a_token_folder_and_keeps_its_shards(failed):
    written = (failed / "tokenize.unfinished/part-00000/train-0.tokens").stat().st_mtime_ns
    api.tokenize("text.jsonl", out=failed, **TOKENIZING)
    assert api.status(failed)[0].state == "finished"
    assert (failed / "train-00000.npy").stat().st_mtime_ns == written
    assert_as_if_tokenized_here(failed)
