"""What every rank does between joining the others and its first step. The cheap checks come first."""

import time

import torch
import torch.distributed as dist

from rankwise.core import device as devices
from rankwise.core.console import log
from rankwise.core.processes import host_name
from rankwise.errors import UserError, ignore
from rankwise.store.events import ReadyEvent
from rankwise.train.distributed import Communicator
from rankwise.train.initial_weights import fill_from_checkpoint, fill_initial_weights
from rankwise.train.job import TrainPlan, node_fault
from rankwise.train.step import Trainer

FOLDER_PATIENCE_SECONDS = 10  # a network file system may take a moment to show a new file


def check_shared_folder(plan: TrainPlan, world: Communicator) -> None:
    """Refuse the job, on all ranks, if any rank cannot see the run folder."""
    host_without_folder = None if _wait_for_run_folder(plan) else host_name()
    hosts = {host for host in world.all_gather(host_without_folder) if host}
    if hosts:
        raise UserError(
            f"{plan.run.path} is not visible on {', '.join(sorted(hosts))}, so checkpoints would be incomplete. "
            "Give an --out on a file system that all nodes share."
        )


def build_trainer(plan: TrainPlan, world: Communicator) -> Trainer:
    """Build this rank's part of the model, with the values that the attempt starts from."""
    device = devices.claim(plan.layout.device, world.local_rank)
    _check_all_reduce(world, device)
    if plan.layout.compile:
        log.info("Compiling the model takes about a minute. Set train.compile=false to skip it.")
    trainer = Trainer(plan.config, plan.shape, plan.layout, device)
    if plan.resume:
        fill_from_checkpoint(trainer, plan.resume.tensors, world)
    else:
        fill_initial_weights(trainer, plan.pretrained, world)
    trainer.make_bf16_copies()
    _record_ready(plan, trainer, world)
    return trainer


def _wait_for_run_folder(plan: TrainPlan) -> bool:
    """Return True as soon as this rank sees the run's manifest, or False if it does not appear."""
    for _ in range(FOLDER_PATIENCE_SECONDS):
        with ignore(UserError, OSError):
            if plan.run.manifest().id == plan.run_id:
                return True
        time.sleep(1)
    return False


def _check_all_reduce(world: Communicator, device: torch.device) -> None:
    """Test the links between the GPUs, so that a bad one shows before minutes of loading and compiling."""
    sums = torch.ones(1024, device=device)
    dist.all_reduce(sums)
    if not (sums == world.size).all():
        raise node_fault(world.rank, "got a wrong sum from its first all-reduce")


def _record_ready(plan: TrainPlan, trainer: Trainer, world: Communicator) -> None:
    """Record where and how the attempt computes. All ranks must call this."""
    hosts = world.gather(host_name())
    if world.rank == 0:
        event = ReadyEvent(
            hosts=list(dict.fromkeys(hosts)),
            device=devices.name(trainer.device),
            dtype=str(trainer.dtype).removeprefix("torch."),
            compiled=trainer.compiled,
        )
        plan.run.record(event)
