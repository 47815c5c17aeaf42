"""A sweep on this machine's null GPUs."""

import pytest

from rankwise import api
from rankwise.errors import UserError
from rankwise.store.run import RunFolder
from rankwise.sweep.local import find_slots
from tests.null_gpu.commands import ON_GPU, SHORT
from tests.null_gpu.machine import uuid_of
from tests.tiny import sweep_words

pytestmark = pytest.mark.null_gpu


def slots_for(settings, ranks=1):
    """Return what each trial would be shown, for each value of CUDA_VISIBLE_DEVICES."""
    found = []
    for setting in settings:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
            if setting is not None:
                patch.setenv("CUDA_VISIBLE_DEVICES", setting)
            try:
                _, slots = find_slots(ranks, None, on_cpu=False)
                found.append([slot.get("CUDA_VISIBLE_DEVICES", "cpu") for slot in slots])
            except UserError as error:
                found.append(str(error))
    return found


def test_whole_gpus_are_named_by_index_or_by_uuid(null_gpu):
    machine = null_gpu("a6000", gpus=4)
    machine.occupy(2, gib=5)
    expected = {
        None: [uuid_of(0), uuid_of(1), uuid_of(3)],
        "3, 2,1": [uuid_of(3), uuid_of(1)],
        f"{uuid_of(1)},{uuid_of(3)[:8]}": [uuid_of(1), uuid_of(3)],
        "1,-1,3": [uuid_of(1)],
        "": ["cpu"],
    }
    assert machine.call(slots_for, list(expected)) == list(expected.values())


def test_each_mig_instance_takes_one_trial(null_gpu):
    machine = null_gpu("a100", gpus=2, slices=2)
    expected = {
        None: [uuid_of(0, 0), uuid_of(0, 1), uuid_of(1, 0), uuid_of(1, 1)],
        f"{uuid_of(1, 1)},{uuid_of(0, 0)}": [uuid_of(1, 1), uuid_of(0, 0)],
        "1": [uuid_of(1, 0), uuid_of(1, 1)],
    }
    assert machine.call(slots_for, list(expected)) == list(expected.values())
    (refusal,) = machine.call(slots_for, [None], 2)
    assert "--ranks 2 needs whole GPUs" in refusal


@pytest.mark.slow
def test_trials_run_on_the_free_mig_instances_that_are_visible(null_gpu, tokens, tmp_path):
    machine = null_gpu("h100", gpus=2, slices=2)
    machine.occupy(0, gib=40)  # a trial on its instance would run out of memory
    visible = ",".join([uuid_of(0, 0), uuid_of(1, 0), uuid_of(1, 1)])
    words = sweep_words(tokens, tmp_path, *ON_GPU, *SHORT, "train.seed=1,2")
    machine.rankwise(*words, env={"CUDA_VISIBLE_DEVICES": visible})
    trials = api.ranking(tmp_path).trials
    assert [(trial.attempts, trial.step) for trial in trials] == [(["finished"], 4)] * 2
    for trial in trials:
        assert RunFolder(trial.path).history().attempts[0].start.layout["device"] == "cuda"
    assert machine.counts().gemm > 0
