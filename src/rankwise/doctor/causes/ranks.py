"""The causes that lie in how the ranks were started, or in how they work together."""

from rankwise.doctor.causes.row import PEERS, WAITING, Cause, Recovery, Trait
from rankwise.verdict import CauseId

ROWS = {
    CauseId.UNEVEN_BATCHES: Cause(
        summary="One rank ran out of batches, while the other ranks continued to train and waited for it.",
        fix="Give every rank the same fixed number of steps, or stop all ranks at the smallest number. If you build "
        "batches by token count, equal numbers of samples are not enough. A longer timeout will not help.",
        symptoms=WAITING,
        recovery=Recovery.STOP,
        secondary=True,
    ),
    CauseId.COLLECTIVE_MISMATCH: Cause(
        summary="The ranks called different collectives at the same point.",
        fix="Make that call on every rank, with the same tensor shapes. In Lightning, check save_checkpoint, synced "
        "logging and monitored metrics. To evaluate only on rank 0, use the model without its DDP wrapper. A longer "
        "timeout will not help.",
        symptoms=WAITING,
        patterns=(
            r"Detected mismatch between collectives",
            r"op\.preamble\.length <= op\.nbytes|Received data size doesn't match expected size",
            r"DDP expects same model across all ranks|appears not to match (sizes|strides) of the same param",
            r"Collective \d+ at entry \d+ (has )?error|Forward order differs across ranks",
            r"Tried to allocate more than 1EB|[Cc]ollectives? (type|size|dtype)? ?mismatch\b",
            r"Detected a disagreement on list (length|contents) between rank|Message truncated ?: received \d+ bytes",
        ),
        recovery=Recovery.STOP,
        secondary=True,
    ),
    CauseId.RANK_STALLED: Cause(
        summary="One rank was alive but busy with other work, and the other ranks timed out while they waited for it.",
        fix="Divide that rank's work (evaluating, saving or preparing data) among all ranks, or move it out of the "
        "job. If that is not possible, give init_process_group a longer timeout.",
        symptoms="The waiting ranks print the errors and their GPUs show 100% use, but they are not the cause.",
        recovery=Recovery.RESTART,
        secondary=True,
    ),
    CauseId.UNUSED_PARAMETERS: Cause(
        summary="Some parameters got no gradient, so DDP could not finish averaging the gradients.",
        fix="Freeze or remove the parameters that the loss does not use. TORCH_DISTRIBUTED_DEBUG=DETAIL prints their "
        "names. Or set find_unused_parameters=True (in Lightning, strategy='ddp_find_unused_parameters_true').",
        symptoms=PEERS,
        patterns=(
            r"Expected to have finished reduction in the prior iteration",
            r"has parameters that were not used in producing (the )?loss",
            r"Parameter(s| indices) which did not receive grad for rank",
            r"Encountered gradient which is undefined, but still allreduced",
        ),
        recovery=Recovery.STOP,
    ),
    CauseId.TASK_COUNT_MISMATCH: Cause(
        summary="The number of processes that started is not the number that the program expects.",
        fix="Start Lightning with srun, with --ntasks-per-node equal to devices and --nodes equal to num_nodes. "
        "Start torchrun with srun and one task per node, with --nnodes equal to --nodes.",
        symptoms="The job hung or timed out because its ranks waited for processes that never started. Lightning "
        "suggests lowering `devices`, but that would leave GPUs idle.",
        patterns=(
            r"You set `(devices|num_nodes)=.*does not match",
            r"You set `--ntasks=\d+` in your SLURM bash script",
            r"the number of (tasks per node|nodes) configured in SLURM .*does not match",
        ),
        recovery=Recovery.STOP,
        secondary=True,
        traits=Trait.NO_RANK | Trait.STARTUP_ONLY | Trait.FROM_DEFAULTS,
    ),
    CauseId.DUPLICATE_GPU: Cause(
        summary="Two ranks use the same GPU.",
        fix="Call torch.cuda.set_device(local_rank) before any other CUDA call, and do not start more ranks than "
        "there are GPUs.",
        symptoms="ncclInvalidUsage appears at the first collective only because NCCL checks the GPUs there.",
        patterns=(r"Duplicate GPU detected", r"Multiple Ranks are using the same GPU"),
        recovery=Recovery.STOP,
        traits=Trait.STARTUP_ONLY,
    ),
    CauseId.LAUNCHER_MISSING: Cause(
        summary="The program expects a launcher to give it its rank, but it was started without one.",
        fix="Start it with torchrun, as in `torchrun --standalone --nproc-per-node=gpu train.py`. srun alone does "
        "not set RANK, LOCAL_RANK or WORLD_SIZE.",
        recovery=Recovery.STOP,
        traits=Trait.NO_RANK,
    ),
}
