"""The causes in which the installed software does not fit the GPU or the system, or finds no GPU."""

from rankwise.doctor.causes.row import PEERS, Case, Cause, IfLogHas, Recovery, Trait
from rankwise.verdict import CauseId

# The name of the GPU, from torch's warnings, nvidia-smi's table or the program's own output.
NAME_THE_CARD = IfLogHas(
    r"\b(?P<card>(Tesla|Quadro|GeForce|TITAN) [A-Z][\w-]*( \d{3,4}\w*)?( Ti)?"
    r"|NVIDIA (RTX (PRO )?A?\d{4}|G?[ABHL]\d{1,3}S?\b))",
    "The log names this GPU: {card}.",
)
OTHER_CARD = "`sinfo -o '%P %G'` lists the cluster's types of GPU."
REBUILD = "`python -m pip install --force-reinstall --no-deps --no-build-isolation --no-cache-dir NAME`"

ROWS = {
    CauseId.BINARY_MISMATCH: Cause(
        summary="A compiled package was built for other versions of torch or of the system's libraries.",
        fix=f"Build the package again on this cluster, against the installed torch: {REBUILD}.",
        hints=(IfLogHas(r"flash_attn\S*(: undefined|\))", "Or do without flash-attn: attn_implementation='sdpa'."),),
        remarks=(PEERS,),
        cases=(
            Case(
                patterns=(r"version [`'](?P<version>(GLIBCXX|CXXABI)_[\d.]+)' not found",),
                summary="A compiled package needs a newer libstdc++ ({version}) than the one that it found.",
                fix="Load a newer GCC module. With conda, install libstdcxx-ng and put $CONDA_PREFIX/lib first in "
                f"LD_LIBRARY_PATH. Or rebuild the package on this cluster: {REBUILD}.",
            ),
            Case(
                patterns=(r"version [`'](?P<version>GLIBC_[\d.]+)' not found",),
                summary="A compiled package was built for a newer glibc ({version}) than this node has.",
                fix=f"Install an older release of the package, use a container, or rebuild it on this cluster: "
                f"{REBUILD}.",
            ),
            Case(
                patterns=(r"(?P<file>(lib(torch|cu|nv|nccl)|nvidia/)[\w./-]{0,99}): undefined symbol",),
                summary="{file} was loaded together with a library of another version.",
                fix="torch brings its own CUDA libraries. Unload the CUDA, cuDNN and NCCL modules, or run `unset "
                "LD_LIBRARY_PATH`. If that does not help, install torch again in a new environment.",
            ),
            Case(
                patterns=(r"(-packages/|/(?=[^/]*:))(?P<file>[\w./+-]{1,200}\.so[\d.]*): undefined symbol",),
                summary="{file} was built for another version of torch, or of another library, than the installed one.",
            ),
            Case(
                patterns=(
                    r"numpy\.(dtype|ufunc|ndarray) size changed, may indicate binary incompatibility\. Expected",
                    r"numpy\.core\.multiarray failed to import|_ARRAY_API not found|Error: Numpy is not available",
                ),
                summary="A compiled package was built for another version of NumPy than the installed one.",
                fix="Upgrade the package that the traceback names, or run `python -m pip install 'numpy<2'`.",
            ),
            Case(
                patterns=(
                    r"operator torchvision::\w+ does not exist|Couldn't load custom C\+\+ ops",
                    r"PyTorch and \w+ were compiled with different CUDA",
                ),
                summary="torchvision or torchaudio was built for another version of torch than the installed one.",
                fix="Install torch, torchvision and torchaudio again, with one command and from one index.",
            ),
        ),
        patterns=(r"undefined symbol: |cuDNN version incompatibility|CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH",),
        recovery=Recovery.STOP,
        traits=Trait.SURVIVABLE | Trait.STARTUP_ONLY,
    ),
    CauseId.GPU_BUILD_MISMATCH: Cause(
        summary="The installed software cannot run on this GPU or with its driver.",
        fix="Install a build of torch for this GPU and for the CUDA version that nvidia-smi shows on a compute node, "
        "or ask for another type of GPU. Only the admins can update the driver.",
        hints=(NAME_THE_CARD,),
        remarks=(PEERS,),
        cases=(
            Case(
                patterns=(
                    r"NVIDIA driver on your system is too old|driver version is insufficient for CUDA runtime",
                    r"PTX was compiled with an unsupported toolchain|forward compatibility was attempted on non",
                    r"unsupported display driver / cuda driver combination|requires a newer CUDA driver",
                ),
                summary="The node's NVIDIA driver is too old for the CUDA version that torch was built with.",
                fix="Run nvidia-smi on a compute node, and install a torch that was built for at most the CUDA "
                "version that it shows. You cannot update the driver. Only the admins can.",
                explains=(CauseId.GPU_MISSING,),
            ),
            Case(
                patterns=(
                    r"no kernel image is available|CUDA error: invalid device function|device kernel image is invalid",
                    r"is not compatible with the current PyTorch installation|no longer supports this GPU",
                    r"too old to be supported by the triton GPU compiler|CUBLAS_STATUS_ARCH_MISMATCH",
                ),
                summary="This build of torch, or of an extension, has no kernels for this type of GPU.",
                fix="Install a build that supports the GPU: an older one for an old GPU, and a newer one for a new "
                f"GPU. torch.cuda.get_arch_list() shows what a build supports. Or ask for another GPU. {OTHER_CARD}",
            ),
            Case(
                patterns=(
                    r"(?i)(doesn't|does not) support (bf16|bfloat16)|bf16 mixed precision requires",
                    r"(?i)(bfloat16|bf16) is (only supported on|not supported on (this|your))",
                    r"Feature '\S*bf16\S*' requires \.target|Type bf16 is not supported",
                ),
                summary="The program asked for bf16, which this GPU does not have.",
                fix="Use fp16 or fp32, or ask for an Ampere GPU or a newer one, such as an A100 or an H100. "
                f"{OTHER_CARD} A job without any GPU can get the same error, so check --gres too.",
            ),
            Case(
                patterns=(
                    r"(?P<feature>FlashAttention) only supports (Ampere|Turing|Hopper)",
                    r"(?P<feature>--tf32) requires Ampere",
                    r"type (?P<feature>fp8)\w* not supported in this architecture",
                ),
                summary="{feature} needs a newer GPU than this one.",
                fix=f"Switch {{feature}} off, or ask for an Ampere GPU or a newer one. {OTHER_CARD}",
            ),
            Case(
                patterns=(
                    r"Torch not compiled with CUDA enabled|PyTorch was compiled without CUDA support",
                    r"Distributed package doesn't have NCCL built in|'torch\._C' has no attribute '_cuda_",
                ),
                summary="The installed torch was built for the CPU only.",
                fix="Install a CUDA build of torch, for at most the CUDA version that nvidia-smi shows on a compute "
                "node. conda chooses the CPU build if you install on a node without a GPU.",
            ),
            Case(
                patterns=(r"CUDA version \(?(?P<version>[\d.]+)\)? (mismatches|does not match) the version",),
                summary="An extension cannot be compiled, because nvcc is from CUDA {version} and torch is from "
                "another.",
                fix="Load the CUDA module whose version is torch.version.cuda. `module spider cuda` lists the "
                "versions.",
            ),
        ),
        recovery=Recovery.STOP,
        traits=Trait.SURVIVABLE | Trait.STARTUP_ONLY,
    ),
    CauseId.GPU_MISSING: Cause(
        summary="A process asked for a GPU that the job does not have.",
        fix="Ask Slurm for one GPU for each process: --gres=gpu:N must match --nproc-per-node, or the number of "
        "devices in the program. With --gpus-per-task, each task sees only its own GPU, as device 0. Slurm numbers a "
        "job's GPUs from 0, so do not set CUDA_VISIBLE_DEVICES.",
        remarks=(PEERS,),
        patterns=(
            r"invalid device ordinal|Error: Invalid device id|device >= 0 && device < num_gpus"
            r"|CUDA_ERROR_INVALID_DEVICE\b",
            r"Error: .{0,99}\b\d+ GPUs?\b.{0,40}\bonly (has |have |found )?\d",
            r"You requested (gpu|GPUs): \[|But your machine only has|No slot '\d+' specified on host",
            r"on CUDA device \d+ but torch\.cuda\.device_count|device_id \S+ is out of range"
            r"|Device \d+ is not (recognized|avail)",
        ),
        cases=(
            Case(
                patterns=(
                    r"No (CUDA|HIP) GPUs are available|Found no NVIDIA driver|no CUDA-capable device is detected",
                    r"only supported with GPUs, no GPUs found|No supported gpu backend found"
                    r"|no GPU resources available",
                    r"(CUDA|GPU)Accelerator`? can ?not run on your system|0 active drivers",
                    r"on a CUDA device but torch\.cuda\.is_available\(\) is False"
                    r"|libcuda\.so(\.1)?: cannot open shared",
                    r"(?i)(Error|Exception): (no (cuda )?(gpus?|cuda)( devices?)? (is |are |was )?(found|available"
                    r"|detected)"
                    r"|(cuda|gpu) (is )?(not |un)available)",
                    r"cannot find any torch accelerator|Failed to infer device type",
                ),
                summary="The program found no GPU.",
                fix="Ask for one with `#SBATCH --gres=gpu:1`, above the script's first command and on a partition that "
                "has GPUs. Do not set CUDA_VISIBLE_DEVICES. A container needs --nv. If you did ask for a GPU, run "
                "nvidia-smi in the job, because the node may be faulty.",
            ),
        ),
        recovery=Recovery.STOP,
        traits=Trait.FROM_DEFAULTS | Trait.SURVIVABLE | Trait.STARTUP_ONLY,
    ),
}
