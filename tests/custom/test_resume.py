"""A run with the user's own parts resumes bit for bit, and on another number of ranks."""

import pytest
import torch
import torch.distributed as dist

from rankwise.errors import UserError
from rankwise.train.distributed import join
from rankwise.train.trial.measure import measure
from tests.custom.models import OPTIMIZERS, OWN, build_trainer, resolve, save, take_step
from tests.tiny import SETTINGS, assert_identical, state
from tests.train.forked_ranks import run_on_ranks

MODEL = {"model.code": f"{OWN}:Model"}
DECODER = {key: value for key, value in SETTINGS.items() if key.startswith("model.")}
RANDOM = MODEL | {"model.args.dropout": 0.2, "model.args.drifts": True}
# These draw random numbers or keep running means, so their steps depend on the layout.
RANDOM_CASES = {
    "muon": RANDOM | {"train.activation_checkpointing": True, "train.precision": "bf16"},
    "noise": RANDOM | {"optim.code": f"{OPTIMIZERS}:Normalised", "optim.args.noise": 0.01},
}
CASES = {
    "muon, without dropout": MODEL | {"optim.muon_lr": 0.002},
    "complete matrices": MODEL | {"optim.code": f"{OPTIMIZERS}:Normalised"},
    "inner optimizer": MODEL | {"optim.code": f"{OPTIMIZERS}:Grouped"},
    "elementwise": MODEL | {"optim.code": f"{OPTIMIZERS}:Signs"},
    # Under FSDP, a rank holds no row of some of the decoder's weights.
    "decoder": DECODER | {"optim.code": "torch.optim:AdamW", "train.loss": f"{OWN}:smoothed_loss"},
    "decoder, complete matrices": DECODER | {"optim.code": "torch.optim:Adafactor"},
}


def train(config, facts, folder, steps, checkpoint=None):
    trainer = build_trainer(config, facts, checkpoint)
    checkpoints = []
    for step in steps:
        take_step(trainer, step)
        if step % 3 == 0:
            checkpoints.append(save(trainer, folder, step))
    return checkpoints[0]


def train_and_resume(runs, folder):
    join()
    halfway = {}
    for name, (config, facts) in runs.items():
        halfway[name] = train(config, facts, folder / name / "straight", range(1, 7))
        train(config, facts, folder / name / "resumed", range(4, 7), halfway[name])
    dist.destroy_process_group()
    return halfway


def resume_elsewhere(runs, halfway, folder):
    join()
    for name, (config, facts) in runs.items():
        train(config, facts, folder / name / "moved", range(4, 7), halfway[name])
    dist.destroy_process_group()


@pytest.mark.slow
def test_a_resume_is_identical_and_fits_another_layout(tmp_path):
    runs = {}
    moved = {}
    for case, settings in (RANDOM_CASES | CASES).items():
        facts = measure(resolve(settings))
        for first, second in (("ddp", "fsdp"), ("fsdp", "ddp")):
            runs[f"{case}, {first}"] = resolve(settings | {"train.parallel": first}), facts
            if case in CASES:
                moved[f"{case}, {first}"] = resolve(settings | {"train.parallel": second}), facts
    halfway = run_on_ranks(2, train_and_resume, runs, tmp_path)[0].value
    run_on_ranks(3, resume_elsewhere, moved, halfway, tmp_path)

    for name in runs:
        straight = state(tmp_path / name / "straight")
        assert_identical({name: state(tmp_path / name / "resumed")}, {name: straight})
        if name in moved:
            after_move = state(tmp_path / name / "moved")
            compared = [key for key, tensor in straight.items() if tensor.is_floating_point()]
            for key in compared:
                torch.testing.assert_close(
                    {name + key: after_move[key]}, {name + key: straight[key]}, rtol=1e-3, atol=1e-4
                )


def first_steps(cases):
    join()
    messages = []
    for config, facts in cases:
        with pytest.raises(UserError) as error:
            take_step(build_trainer(config, facts), 1)
        messages.append(str(error.value))
    dist.destroy_process_group()
    return messages


@pytest.mark.slow
def test_an_optimizer_that_would_be_wrong_or_could_not_resume_is_refused():
    facts = measure(resolve(MODEL))
    signs = MODEL | {"optim.code": f"{OPTIMIZERS}:Signs", "train.parallel": "fsdp"}
    mistakes = [{"optim.args.normalise": True}, {"optim.args.keeps": "object"}, {"optim.args.keeps": "rank"}]
    cases = [(resolve(signs | mistake), facts) for mistake in mistakes]
    claim, helper, rank = run_on_ranks(2, first_steps, cases)[0].value
    assert "Signs has elementwise = True, but" in claim
    assert "helper, which a checkpoint cannot hold" in helper
    assert "other state on each rank" in rank
