"""Tells whether a build of torch suits a GPU and its driver, and which build to install if it does not."""

import re

Capability = tuple[int, int]  # a GPU's compute capability, as major and minor version

# PyTorch's build for CUDA 12.6 has kernels for these capabilities. Its builds for CUDA 13 begin at 7.5.
CU126_MIN_CAPABILITY = (5, 0)
CU126_MAX_CAPABILITY = (9, 0)
MIN_CUDA = 12  # no version of torch that rankwise supports is built for an older CUDA


def has_kernels(architectures: list[str], capability: Capability) -> bool:
    """Tell whether a build runs on a GPU. `architectures` is torch.cuda.get_arch_list()."""
    if not architectures:  # the build does not say
        return True
    return any(_runs_on(architecture, capability) for architecture in architectures)


def _runs_on(architecture: str, capability: Capability) -> bool:
    """Tell whether kernels that were compiled for an architecture such as sm_90 run on a GPU."""
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)
    if not match:  # such as AMD's gfx942, for which we do not know the rules
        return True
    kind, major, minor, suffix = match.groups()
    built_for = (int(major), int(minor))
    if suffix == "a":  # the kernels use features of exactly this model
        return capability == built_for
    if kind == "compute" and not suffix:  # PTX, which the driver compiles for any later GPU
        return capability >= built_for
    return capability >= built_for and capability[0] == built_for[0]


def advice_for_gpu(capability: Capability) -> str:
    """Say what to install for a GPU that the installed build has no kernels for."""
    if capability < CU126_MIN_CAPABILITY:
        return "No build of torch runs on a GPU this old, so use another GPU"
    if capability <= CU126_MAX_CAPABILITY:
        return "Install PyTorch's cu126 build (for CUDA 12.6)"
    return "Install PyTorch's cu130 build (for CUDA 13.0) or a later one"


def advice_for_driver(driver_cuda: int) -> str:
    """Say what to install for an old driver. `driver_cuda` is the newest major version of CUDA that it runs."""
    if driver_cuda < MIN_CUDA:
        return "No build of torch runs on a driver this old, so have the driver updated"
    example = f"cu{driver_cuda}0"
    if driver_cuda == 12:  # PyTorch has no cu120 build
        example = "cu126"
    return f"Have the driver updated, or install a build of PyTorch for CUDA {driver_cuda}, such as {example}"
