"""The GPUs that rankwise knows by name.

Peaks are dense TFLOP/s from NVIDIA's data sheets for each model. Memory is what nvidia-smi shows, which is a little
below the name's. `link` is our own rough figure for an all-reduce's GB/s within a node: NVLink's, or else PCIe's.
"""

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Gpu:
    name: str
    mebibytes: int
    bf16_tflops: float | None  # None if it has no bf16
    fp32_tflops: float
    link: float

    def peak_flops(self, bf16: bool) -> float:
        return 1e12 * ((bf16 and self.bf16_tflops) or self.fp32_tflops)


PCIE = 20
# Of one model, the smallest memory comes first: it is taken when a name leaves that open.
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


def find(name: str) -> Gpu | None:
    """From a100-40gb, a GRES type such as a100_80, or the driver's name, such as NVIDIA A100-SXM4-80GB."""
    text = re.sub(r"(?<![a-z0-9])([0-9]{2,3}) ?(gib|gb|g)?(?![a-z0-9])", r"\1gb", name.lower().replace("rtx", " "))
    words = set(re.split(r"[^a-z0-9]+", text))
    if "mig" in words or re.search(r"[0-9]g\.[0-9]", text):  # a slice of one
        return None
    sizes = {word for word in words if re.fullmatch(r"[0-9]+gb", word)}
    fitting = [gpu for gpu in KNOWN if {*gpu.name.split("-")[:-1]} <= words and sizes <= {gpu.name.rpartition("-")[2]}]
    found = max(fitting, key=lambda gpu: gpu.name.count("-"), default=None)
    return replace(found, link=PCIE) if found and "pcie" in words and "pcie" not in found.name else found
