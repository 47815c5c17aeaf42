"""The GPUs that rankwise knows by name.

The peaks are the dense TFLOP/s from NVIDIA's data sheet for each model. The memory is what nvidia-smi shows, which can
be a little less than the name says. The link speed is our own rough figure for an all-reduce within a node, over NVLink
if the GPU has it, or else over PCIe.
"""

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Gpu:
    name: str  # words joined by hyphens, of which the last is the memory
    mebibytes: int
    bf16_tflops: float | None  # None if it has no bf16
    fp32_tflops: float
    link_gb_per_s: float

    @property
    def link_bytes_per_s(self) -> float:
        return self.link_gb_per_s * 1e9

    def peak_flops(self, bf16: bool) -> float:
        """Return the peak FLOP/s. A GPU without bf16 emulates it, at the speed of fp32 at best."""
        if bf16 and self.bf16_tflops:
            return 1e12 * self.bf16_tflops
        return 1e12 * self.fp32_tflops


PCIE = 20  # GB/s
# For each model, the smallest memory comes first, because `find` takes the first if a name does not give the memory.
KNOWN = (
    Gpu("v100-16gb", 16_384, None, 15.7, 120),
    Gpu("v100-32gb", 32_768, None, 15.7, 120),
    Gpu("a100-40gb", 40_960, 312, 19.5, 230),
    Gpu("a100-80gb", 81_920, 312, 19.5, 230),
    Gpu("a6000-48gb", 49_140, 155, 38.7, PCIE),
    Gpu("l40s-48gb", 46_068, 362, 91.6, PCIE),
    Gpu("h100-80gb", 81_559, 989, 67, 360),
    Gpu("h100-94gb", 95_830, 989, 67, 360),
    Gpu("h100-pcie-80gb", 81_559, 756, 51, 2 * PCIE),
    Gpu("h100-nvl-94gb", 95_830, 835, 60, 2 * PCIE),
    Gpu("h200-141gb", 143_771, 989, 67, 360),
    Gpu("h200-nvl-141gb", 143_771, 835, 60, 2 * PCIE),
)
MEMORY_SIZE = re.compile(r"(?<![a-z0-9])([0-9]{2,3}) ?(gib|gb|g)?(?![a-z0-9])")  # such as 80, 80g or 80 GiB
MIG_PROFILE = re.compile(r"[0-9]g\.[0-9]")  # such as 3g.20gb


def find(name: str) -> Gpu | None:
    """Find a GPU by our name (a100-80gb), a GRES type (a100_80) or the driver's name (NVIDIA A100-SXM4-80GB)."""
    text = name.lower().replace("rtx", " ")
    text = MEMORY_SIZE.sub(r"\1gb", text)
    words = set(re.split(r"[^a-z0-9]+", text))
    if "mig" in words or MIG_PROFILE.search(text):  # only a slice of a GPU
        return None
    matching = [gpu for gpu in KNOWN if _matches(gpu, words)]
    if not matching:
        return None
    most_specific = max(matching, key=lambda gpu: gpu.name.count("-"))
    if "pcie" in words and "pcie" not in most_specific.name:
        return replace(most_specific, link_gb_per_s=PCIE)
    return most_specific


def _matches(gpu: Gpu, words: set[str]) -> bool:
    """Tell whether the words name this model, and give no other memory size than it has."""
    *model_words, memory = gpu.name.split("-")
    given_sizes = [word for word in words if re.fullmatch(r"[0-9]+gb", word)]
    return words.issuperset(model_words) and all(size == memory for size in given_sizes)
