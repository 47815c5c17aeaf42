"""Finding a model's, tokenizer's or data set's files: in a local folder, else on the Hugging Face hub."""

import glob
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rankwise.core.console import format_bytes, log
from rankwise.core.files import user_path
from rankwise.errors import UserError, first_line

# As the hub itself tells a data set's splits apart.
HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id|idation)?|dev|eval(uation)?)(?![a-z])", re.IGNORECASE)


def fetch(name: str, patterns: list[str]) -> Path:
    """The folder called `name`, or a local copy of the files in that hub repository that match `patterns`."""
    local = user_path(name)
    if local.is_dir():
        return local
    if local.exists():
        raise UserError(f"{name} is a file. Give the folder that holds it.")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"There is no folder {name}. Check the path, or give a hub name like openai-community/gpt2.")

    from huggingface_hub import snapshot_download, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()  # type: ignore[attr-defined]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the client lets through the errors of its HTTP library, which changes by version
        reason = first_line(error).rstrip(".")
        raise UserError(
            f"{name!r} is not a folder here, and the Hugging Face hub did not supply it ({reason}). "
            "Check the name; for a gated model run `hf auth login`; on an offline node, download it beforehand."
        ) from None


def cache_folder() -> str:
    """Return the folder in which `fetch` keeps what it downloads."""
    from huggingface_hub import constants

    return str(constants.HF_HUB_CACHE)


def fetch_dataset(url: str, is_data: Callable[[str], bool]) -> list[tuple[str, Path]]:
    """The address and a copy in the hub's cache of each file at hf://datasets/OWNER/NAME[@REVISION][/PATH or GLOB]."""
    if not url.startswith("hf://datasets/") or url.rstrip("/").count("/") < 4:
        raise UserError(f"{url} names no data set. Write hf://datasets/OWNER/NAME, and then a path or a glob if any.")

    from huggingface_hub import HfFileSystem, constants, hf_hub_download, try_to_load_from_cache, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()  # type: ignore[attr-defined]
    try:
        remote: Any = HfFileSystem(skip_instance_cache=True)
        listed = remote.glob(url, detail=True) if glob.has_magic(url) else remote.find(url, detail=True)
        sizes = {name: info["size"] for name, info in sorted(listed.items()) if info["type"] == "file"}
        names = [name for name in sizes if is_data(Path(name).name)]
        # Beside Parquet there are often pictures, scripts, or the same data in another form.
        names = [name for name in names if name.endswith(".parquet")] or names
        if not names:
            raise UserError(f"{url} matches no data files. Check the path on the data set's page.")
        names = _without_held_out(names, url)
        places = [remote.resolve_path(name) for name in names]
        wanted: list[dict[str, Any]] = [
            {"repo_id": at.repo_id, "filename": at.path_in_repo, "revision": at.revision, "repo_type": "dataset"}
            for at in places
        ]
        cached = [isinstance(try_to_load_from_cache(**file), str) for file in wanted]
        needed = sum(sizes[name] for name, there in zip(names, cached, strict=True) if not there)
        cache = Path(constants.HF_HUB_CACHE).absolute()
        free = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free
        if needed > free:
            raise UserError(
                f"{url} is {format_bytes(needed)} to download, and {cache} has {format_bytes(free)} free. "
                "Name a folder or a glob within the data set, or set HF_HOME to a larger disk."
            )
        if needed:
            log.info(f"Downloading {format_bytes(needed)} of {url} to {cache}.")
        return [(f"hf://{name}", Path(hf_hub_download(**file))) for name, file in zip(names, wanted, strict=True)]
    except UserError:
        raise
    except Exception as error:  # as in `fetch`
        raise UserError(
            f"The Hugging Face hub did not supply {url} ({first_line(error).rstrip('.')}). Check the name; for a gated "
            "data set run `hf auth login`; on an offline node, download it beforehand and name its folder."
        ) from None


def _without_held_out(names: list[str], url: str) -> list[str]:
    """Only the part in which the names differ counts, so that the data set's own name does not."""
    shared = len(os.path.commonpath(names))
    held_out = [name for name in names if HELD_OUT.search(name[shared:])]
    if len(held_out) in (0, len(names)):
        return names
    more = f" and {len(held_out) - 1:,} more" * (len(held_out) > 1)
    log.warning(
        f"Left out of {url}, as test or validation data: hf://{held_out[0]}{more}. Name such files to read them."
    )
    return sorted(set(names) - set(held_out))
