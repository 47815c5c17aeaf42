"""The further kinds of folder that each release stored."""

import json
from pathlib import Path

import pytest

from rankwise import api
from tests.released.packing import unpack
from tests.released.record_kinds import RUNS, continued_loss, steered_logprobs

RELEASES = sorted(Path(__file__).with_name("kinds").glob("[0-9]*"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    """What the release found. Its files are in the working folder."""
    unpack(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads((request.param / "expected.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_a_run_goes_on_as_it_would_have(run, expected):
    assert continued_loss(run) == pytest.approx(expected["continued"][run], abs=1e-3)


def test_a_lens_of_a_few_tokens_steers_as_it_did(expected):
    assert steered_logprobs() == pytest.approx(expected["steered"], abs=1e-3)


def test_all_of_it_is_listed_and_compared(expected):
    assert {status.state for status in api.status(".")} == {"finished"}
    assert len(api.compare(["auto", "branch", "branches"]).trials) == 4
