"""The causes in which the job lacks something that it needs: software, a GPU or a file."""

from rankwise.doctor.causes.row import Cause, Recovery, Trait
from rankwise.verdict import CauseId

ROWS = {
    CauseId.BINARY_MISMATCH: Cause(
        summary="A compiled package was built for other versions of torch or of the system's libraries.",
        fix="Build the package again on this cluster, against the installed torch: `python -m pip install "
        "--force-reinstall --no-deps --no-build-isolation --no-cache-dir NAME`.",
        recovery=Recovery.STOP,
    ),
    CauseId.GPU_BUILD_MISMATCH: Cause(
        summary="The installed software cannot run on this GPU or with its driver.",
        fix="Install a build of torch for this GPU and for the CUDA version that nvidia-smi shows on a compute "
        "node, or ask for another type of GPU. Only the admins can update the driver.",
        recovery=Recovery.STOP,
    ),
    CauseId.GPU_MISSING: Cause(
        summary="A process asked for a GPU that the job does not have.",
        fix="Ask Slurm for one GPU for each process, as in `#SBATCH --gres=gpu:N`. With --gpus-per-task, each "
        "task sees only its own GPU, as device 0.",
        recovery=Recovery.STOP,
        traits=Trait.FROM_DEFAULTS,
    ),
    CauseId.ENVIRONMENT: Cause(
        summary="The job's environment lacks a module, a package or a program that the job needs.",
        fix="Load the modules and activate the environment inside the job script. Install what is missing on the "
        "login node, with `python -m pip install`. `module spider NAME` lists the cluster's modules.",
        recovery=Recovery.STOP,
    ),
    CauseId.MISSING_FILE: Cause(
        summary="A file or a folder that the job needs does not exist.",
        fix="Check the path. A job starts in the folder where you ran sbatch, and not in the folder of its "
        "script, so use an absolute path or `cd` first.",
        recovery=Recovery.STOP,
    ),
}
