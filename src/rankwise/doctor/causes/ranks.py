"""The causes that lie in how the ranks were started, or in how they work together."""

from rankwise.doctor.causes.row import PEERS, WAITING, Case, Cause, IfLogHas, Recovery, Trait
from rankwise.verdict import CauseId

ROWS = {
    CauseId.UNEVEN_BATCHES: Cause(
        summary="One rank ran out of batches, while the other ranks continued to train and waited for it.",
        fix="Give every rank the same fixed number of steps, or stop all ranks at the smallest number. If you build "
        "batches by token count, equal numbers of samples are not enough. In Lightning, set the Trainer's "
        "limit_train_batches to a number that every rank reaches. A longer timeout will not help.",
        remarks=(WAITING,),
        check="Print the number of batches on each rank.",
        recovery=Recovery.STOP,
        secondary=True,
    ),
    CauseId.COLLECTIVE_MISMATCH: Cause(
        summary="The ranks called different collectives at the same point.",
        fix="Make that call on every rank, with the same tensor shapes. In Lightning, check save_checkpoint, synced "
        "logging and monitored metrics. To evaluate only on rank 0, use the model without its DDP wrapper. A longer "
        "timeout will not help.",
        remarks=(WAITING,),
        check="TORCH_DISTRIBUTED_DEBUG=DETAIL makes torch compare the collectives of all ranks.",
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
        check="Run the job again under `rankwise watch`, which shows where each process waits.",
        recovery=Recovery.RESTART,
        secondary=True,
    ),
    CauseId.UNUSED_PARAMETERS: Cause(
        summary="Some parameters got no gradient, so DDP could not finish averaging the gradients.",
        fix="Freeze or remove the parameters that the loss does not use. TORCH_DISTRIBUTED_DEBUG=DETAIL prints their "
        "names. Or set find_unused_parameters=True (in Lightning, strategy='ddp_find_unused_parameters_true').",
        remarks=(PEERS,),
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
        remarks=(
            IfLogHas(
                r"[Tt]imed out|Timeout|CANCELLED AT.*TIME LIMIT",
                "The job timed out because its ranks waited for processes that never started.",
            ),
            IfLogHas(r"You set `devices=", "Lightning suggests lowering `devices`, but that would leave GPUs idle."),
        ),
        check="Compare --nodes and --ntasks-per-node with the number of processes that the program expects.",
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
        remarks=(IfLogHas(r"ncclInvalidUsage", "ncclInvalidUsage is only how NCCL reports this."),),
        check="Make sure that each process calls torch.cuda.set_device(local_rank) before any other CUDA call.",
        patterns=(r"Duplicate GPU detected", r"Multiple Ranks are using the same GPU"),
        recovery=Recovery.STOP,
        traits=Trait.STARTUP_ONLY,
    ),
    CauseId.LAUNCHER_MISSING: Cause(
        summary="The program expects a launcher to give it its rank, but it was started without one.",
        fix="Start it with torchrun, as in `torchrun --standalone --nproc-per-node=gpu train.py`. srun alone does not "
        "set RANK, LOCAL_RANK or WORLD_SIZE.",
        patterns=(
            r"Please use `accelerate launch`|(?i:Error: .*\b(launch|run|start)\w* .{0,30}(with|using|via) `?torchrun)",
        ),
        cases=(
            Case(
                patterns=(
                    r"environment variable (?P<name>\w+) expected, but not set",
                    r"KeyError: '(?P<name>(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_ADDR|MASTER_PORT)'",
                    r"with multinode, but `(?P<name>MASTER_ADDR)` env was not set",
                ),
                summary="The program needs the variable {name}, which a launcher sets. It was started without one.",
            ),
            Case(
                patterns=(r"KeyError: '(?P<name>SLURM_(PROCID|LOCALID|NODEID|STEP_\w+))'",),
                summary="The program needs the variable {name}, which srun sets.",
                fix="Start the program with srun, inside a job script.",
            ),
            Case(
                patterns=(r"Default process group has not been initialized",),
                summary="The program used torch.distributed, but it had not called init_process_group.",
                fix="Most programs call it only if a launcher has set RANK. So start the program with torchrun, as in "
                "`torchrun --standalone --nproc-per-node=gpu train.py`. If you did, call init_process_group earlier.",
            ),
        ),
        recovery=Recovery.STOP,
        traits=Trait.NO_RANK | Trait.SURVIVABLE,
    ),
}
