"""Finding a lens by its name: a path on this machine, or OWNER/NAME[@REVISION][/PATH] on the Hugging Face hub."""

import glob
from fnmatch import fnmatchcase
from pathlib import Path

from rankwise.core import hub
from rankwise.core.console import log
from rankwise.core.files import user_path
from rankwise.errors import UserError
from rankwise.store.lens import LENS


def find_lens(name: str | Path, model: str) -> Path:
    """Return the file or folder of a lens. Download it if it is on the hub."""
    local = user_path(name)
    if local.exists() or not _is_hub_name(name):
        return local

    owner, repository, *parts = str(name).strip("/").split("/")
    patterns = _list_patterns("/".join(parts), model)
    folder = hub.fetch(f"{owner}/{repository}", patterns)
    # The cache may also hold files from earlier downloads.
    stored = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.pt"))
    found = [file for file in stored if any(fnmatchcase(file, pattern) for pattern in patterns)]
    advice = f"Give the whole path of one file, as in {owner}/{repository}/FOLDER/FILE.pt."
    if not found:
        raise UserError(f"{name} on the Hugging Face hub has no lens for {model}. {advice}")
    if len(found) > 1:
        raise UserError(f"{name} has {len(found)} lenses, such as {found[0]} and {found[1]}. {advice}")
    log.info(f"Using {found[0]} from {owner}/{repository}.")
    return folder / found[0]


def _is_hub_name(name: str | Path) -> bool:
    """Tell a hub name from a mistyped path, as far as that is possible."""
    if isinstance(name, Path) or name.startswith((".", "/", "~")):
        return False
    parts = name.strip("/").split("/")
    return len(parts) > 1 and not parts[1].endswith(".pt") and not Path(parts[0]).exists()


def _list_patterns(path: str, model: str) -> list[str]:
    """Return the patterns of the files that `path` within a repository may mean."""
    if path.endswith(".pt"):
        return [glob.escape(path)]
    if path:
        return [f"{glob.escape(path)}/{file}" for file in (LENS, "lens.pt", "*_jacobian_lens.pt")]
    # A collection has lenses for many models, and names each file after its model.
    model_name = Path(model.partition("@")[0]).name
    return [LENS, "lens.pt", f"*/{glob.escape(model_name)}_jacobian_lens.pt"]
