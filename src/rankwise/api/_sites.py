"""Writing and checking site files."""

from pathlib import Path

from rankwise.core.files import user_path
from rankwise.sitecheck.findings import SiteChecked


def init_site(
    out: str | Path = "site.toml", *, partition: str | None = None, account: str | None = None, qos: str | None = None
) -> Path:
    """Write a site file that this cluster's sbatch accepts, and return its path. Call this on a login node."""
    from rankwise.slurm.site_init import write_draft

    path = user_path(out)
    write_draft(path, partition, account, qos)
    return path


def check_site(site: str | Path, *, out: str | Path = ".", nodes: int = 2) -> SiteChecked:
    """Try a site with a job of at most two minutes, and wait for it. `out` is the folder that the nodes must share."""
    from rankwise.sitecheck import start
    from rankwise.slurm.site import load_site

    return start.check_site(load_site(user_path(site)), user_path(out), nodes)
