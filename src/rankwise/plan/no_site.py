"""Planning with --gpu, for a user who has no site file."""

from rankwise.core import gpus
from rankwise.core.console import printable
from rankwise.errors import UserError, suggest
from rankwise.slurm.site import Site

GPUS_PER_NODE = 8


def imagine_site(gpu: str, ranks: int) -> Site:
    """Return a site that has usual nodes of this GPU, no time limit and no prices."""
    if gpu.isdecimal():
        raise UserError(f"--gpu takes the name of a GPU, not {gpu:.20}. Give the number of GPUs with --ranks.")
    if gpus.find(gpu) is None:
        raise UserError(
            f"--gpu {printable(gpu):.100} is not known. {suggest(gpu.lower(), list_gpus())} For any other GPU, "
            "give --site with a file that sets gpus_per_node, gpu_memory and gpu_tflops."
        )
    if ranks > GPUS_PER_NODE and ranks % GPUS_PER_NODE:
        raise UserError(
            f"{ranks} ranks do not fill whole nodes, and --gpu assumes that a node has {GPUS_PER_NODE} GPUs. "
            f"Give a multiple of {GPUS_PER_NODE}, or describe your nodes in a file for --site."
        )
    return Site(gpu=gpu, gpus_per_node=GPUS_PER_NODE)


def describe_assumptions(site: Site) -> str:
    """Say what an imagined site assumes. The figures for several nodes depend on it."""
    return (
        f"Without --site, the plan assumes nodes of {site.gpus_per_node} GPUs, "
        f"with a network of {site.network_gbps:g} Gbit/s between them."
    )


def list_gpus() -> list[str]:
    """List the names that --gpu takes."""
    return [gpu.name for gpu in gpus.KNOWN]
