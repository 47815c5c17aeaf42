"""A machine with null GPUs, and ways to start processes on it."""

import json
import os
import uuid
from dataclasses import dataclass
from pathlib import Path

from tests.null_gpu import counters
from tests.null_gpu.build import LIBRARY, build, cache_folder

REPOSITORY = Path(__file__).parents[2]
# An interpreter with a CUDA 13 build of torch and our other dependencies.
PYTHON = os.environ.get("NULL_GPU_PYTHON") or str(REPOSITORY / ".venv-cuda/bin/python")
NO_PYTHON = f"{PYTHON} has no CUDA 13 build of torch. Run `make .venv-cuda/ready`, or set NULL_GPU_PYTHON."


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    gib: float


CARDS = {
    "v100": Card("Tesla V100-SXM2-32GB", 70, 32),  # CUDA 13 has no kernels for it
    "t4": Card("Tesla T4", 75, 15),
    "a100": Card("NVIDIA A100-SXM4-40GB", 80, 40),
    "a6000": Card("NVIDIA RTX A6000", 86, 48),
    "h100": Card("NVIDIA H100 80GB HBM3", 90, 80),
}


def uuid_of(gpu, instance=None):
    """Return the name that stub/machine.c gives a GPU, or one of its MIG instances."""
    whole = 16 * (gpu + 1)
    if instance is None:
        return f"GPU-{uuid.UUID(bytes=bytes([whole] * 16))}"
    return f"MIG-{uuid.UUID(bytes=bytes([whole + instance + 1] * 16))}"


class Machine:
    """Keeps its counts and planted faults in `folder`.

    `gib` replaces the card's own memory. `slices` cuts each GPU into MIG instances. `driver` is the newest CUDA that
    the driver runs, such as 12080 for 12.8.
    """

    def __init__(self, folder, card, gpus=1, *, gib=None, slices=0, driver=13000):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "counts").write_bytes(bytes(counters.LAYOUT.itemsize))
        library = build(PYTHON)
        import_paths = [os.environ.get("PYTHONPATH"), str(REPOSITORY / "src"), str(REPOSITORY)]
        self.env = {
            "NULL_GPU_NAME": CARDS[card].name,
            "NULL_GPU_CAPABILITY": str(CARDS[card].capability),
            "NULL_GPU_MIB": str(round(1024 * (gib or CARDS[card].gib))),
            "NULL_GPU_COUNT": str(gpus),
            "NULL_GPU_SLICES": str(slices),
            "NULL_GPU_DRIVER": str(driver),
            "NULL_GPU_COUNTS": str(folder / "counts"),
            "NULL_GPU_FAULTS": str(folder),
            "LD_PRELOAD": str(library / LIBRARY),
            "LD_LIBRARY_PATH": str(library),
            "TRITON_LIBCUDA_PATH": str(library),
            "PYTHONPATH": os.pathsep.join(filter(None, import_paths)),
            "GLOO_SOCKET_IFNAME": "lo",
            # Kernels that were tuned on made-up timings must not reach the cache of a real GPU.
            "TORCHINDUCTOR_CACHE_DIR": str(cache_folder() / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",  # cuDNN cannot run here
            "TORCH_NCCL_RANKS_PER_ROOT": str(counters.MAX_RANKS),  # or rank 0 waits for the ids of other roots
        }

    def counts(self):
        """Return the sum of what all processes on this machine have done so far."""
        return counters.parse((self.folder / "counts").read_bytes())

    def hang(self, gpu):
        """Make everything that waits for this GPU, or for a collective with it, wait until `recover`."""
        (self.folder / f"hang-{gpu}").touch()

    def recover(self, gpu):
        (self.folder / f"hang-{gpu}").unlink()

    def occupy(self, gpu, gib):
        """Let another program hold some of this GPU's memory."""
        (self.folder / f"taken-{gpu}").write_text(str(round(gib * 2**30)))

    def options(self, env=None):
        """Return the options that make a `Command` of tests.tiny run rankwise on this machine."""
        return {"program": (PYTHON, "-m", "rankwise"), "env": self.env | (env or {})}

    def rankwise(self, *words, status=0, env=None):
        """Run `rankwise WORDS` to its end, and return the Command."""
        return self.python("-m", "rankwise", *words, status=status, env=env)

    def python(self, *words, status=0, env=None):
        """Run `python WORDS` to its end, and return the Command."""
        from tests import tiny  # imports torch, which `python -m tests.null_gpu` can do without

        return tiny.rankwise(*words, status=status, program=(PYTHON,), env=self.env | (env or {}))

    def call(self, function, *arguments, env=None):
        """Call a module's function in a new process on this machine. Arguments and result travel as JSON."""
        result = self.folder / "result.json"
        target = [function.__module__, function.__name__]
        self.python("-m", "tests.null_gpu.child", *target, json.dumps(arguments), result, env=env)
        return json.loads(result.read_text())
