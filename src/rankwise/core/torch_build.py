"""Whether a build of torch suits a GPU and its driver, and which build to install if it does not."""

import re

Capability = tuple[int, int]

# The capabilities that PyTorch's build for CUDA 12.6 has kernels for. Its builds for CUDA 13 begin at 7.5.
CU126_OLDEST, CU126_NEWEST = (5, 0), (9, 0)
OLDEST_CUDA = 12  # that any torch of ours is built for


def has_kernels(architectures: list[str], capability: Capability) -> bool:
    """Tell whether a build runs on a GPU. `architectures` is torch.cuda.get_arch_list()."""
    return not architectures or any(_runs_on(architecture, capability) for architecture in architectures)


def _runs_on(architecture: str, capability: Capability) -> bool:
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)
    if not match:  # such as AMD's gfx942, whose rules we do not know
        return True
    kind, major, minor, suffix = match.groups()
    built = (int(major), int(minor))
    if suffix == "a":  # uses features of exactly this model
        return capability == built
    if kind == "compute" and not suffix:  # PTX, which the driver compiles for any later GPU
        return capability >= built
    return capability >= built and capability[0] == built[0]


def advice_for_gpu(capability: Capability) -> str:
    if capability < CU126_OLDEST:
        return "No build of torch runs on a GPU this old, so use another GPU"
    if capability <= CU126_NEWEST:
        return "Install PyTorch's cu126 build (for CUDA 12.6)"
    return "Install PyTorch's cu130 build (for CUDA 13.0) or a later one"


def advice_for_driver(driver_cuda: int) -> str:
    """Say what to install. `driver_cuda` is the newest major version of CUDA that the driver runs."""
    if driver_cuda < OLDEST_CUDA:
        return "No build of torch runs on a driver this old, so have the driver updated"
    example = "cu126" if driver_cuda == OLDEST_CUDA else f"cu{driver_cuda}0"
    return f"Have the driver updated, or install a build of PyTorch for CUDA {driver_cuda}, such as {example}"
