"""Finding the files of a model, a tokenizer or a data set: in a local folder, or else on the Hugging Face hub.

The hub's client passes on the errors of its HTTP library, which differs between versions. So any Exception is caught.
"""

import glob
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankwise.core.console import format_bytes, log
from rankwise.core.files import user_path
from rankwise.errors import UserError, first_line

REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")  # such as main, step1000 or refs/pr/3

SelectFiles = Callable[[list[str]], list[str]]  # it gets the names of all files, and returns those to download


@dataclass(frozen=True)
class _DatasetFile:
    url: str
    size: int
    repository: str
    revision: str
    path: str  # within the repository


def fetch(name: str, patterns: list[str]) -> Path:
    """Return the folder called `name`, or else a local copy of that hub repository's files that match `patterns`.

    On the hub, NAME@REVISION names a branch, a tag or a commit.
    """
    local = user_path(name)
    if local.is_dir():
        return local
    if local.exists():
        raise UserError(f"{name} is a file. Give the folder that holds it.")
    repository, revision = _split_revision(name)
    try:
        return _download(repository, patterns, revision=revision)
    except Exception as error:
        raise UserError(
            f"{name!r} is not a local folder, and the Hugging Face hub did not supply it. "
            f"{_explain_refusal(error, repository)}"
        ) from None


def _split_revision(name: str) -> tuple[str, str | None]:
    """Split a hub name into its repository and its revision. Refuse a name that cannot be on the hub."""
    repository, at_sign, revision = name.partition("@")
    if not repository or name.startswith((".", "/", "~")) or repository.count("/") > 1:
        raise UserError(f"There is no folder {name}. Check the path, or give a hub name like openai-community/gpt2.")
    if not at_sign:
        return name, None
    if user_path(repository).is_dir():
        raise UserError(f"{repository} is a local folder, which has no revisions. Remove @{revision}.")
    if not REVISION.fullmatch(revision):
        raise UserError(f"{name!r} has no valid revision after the @. Give a branch, a tag or a commit, as in @main.")
    return repository, revision


def _explain_refusal(error: Exception, page: str) -> str:
    """Say why the hub did not supply a repository, and what to do. `page` is the repository's path on the website."""
    from huggingface_hub import errors

    address = f"https://huggingface.co/{page}"
    cause: BaseException | None = error
    while cause is not None:  # the client often wraps the hub's answer in a more general error
        if isinstance(cause, errors.GatedRepoError):
            return f"It is a gated repository. Ask for access at {address}, and then run `hf auth login`."
        if isinstance(cause, errors.RevisionNotFoundError):
            return f"It has no such revision. {address} lists its branches, tags and commits."
        cause = cause.__cause__
    return (
        f"The reason is: {first_line(error).rstrip('.')}. Check the name. If it is private or gated, ask for access "
        "and run `hf auth login`. For an offline node, download it beforehand."
    )


def cache_folder() -> str:
    """Return the folder in which `fetch` keeps what it downloads."""
    from huggingface_hub import constants

    return str(constants.HF_HUB_CACHE)


def fetch_dataset(url: str, select: SelectFiles) -> list[tuple[str, Path]]:
    """Download hf://datasets/OWNER/NAME[@REVISION][/PATH or GLOB]. Returns each chosen file's URL and local copy."""
    if not url.startswith("hf://datasets/") or url.rstrip("/").count("/") < 4:
        raise UserError(f"{url} names no data set. Write hf://datasets/OWNER/NAME, and then a path or a glob if any.")
    try:
        files = _list_data_files(url, select)
        _check_disk_space(url, files)
        patterns = [glob.escape(file.path) for file in files]
        folder = _download(files[0].repository, patterns, repo_type="dataset", revision=files[0].revision)
    except UserError:
        raise
    except Exception as error:
        page = "/".join(url.removeprefix("hf://").split("/")[:3]).partition("@")[0]
        raise UserError(f"The Hugging Face hub did not supply {url}. {_explain_refusal(error, page)}") from None
    return [(file.url, folder / file.path) for file in files]


def _download(repository: str, patterns: list[str], **options: Any) -> Path:
    """Bring the matching files into the hub's cache, and return their folder."""
    from huggingface_hub import snapshot_download, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()  # type: ignore[attr-defined]
    return Path(snapshot_download(repository, allow_patterns=patterns, **options))


def _list_data_files(url: str, select: SelectFiles) -> list[_DatasetFile]:
    """List the files to read at a data set's URL, sorted by name."""
    from huggingface_hub import HfFileSystem

    remote: Any = HfFileSystem(skip_instance_cache=True)
    if glob.has_magic(url):
        entries = remote.glob(url, detail=True)
    else:
        entries = remote.find(url, detail=True)
    names = select([name for name in sorted(entries) if entries[name]["type"] == "file"])
    if not names:
        raise UserError(f"{url} matches no data files. Check the path on the data set's page.")

    files = []
    for name in names:
        place = remote.resolve_path(name)
        size = entries[name]["size"]
        files.append(_DatasetFile(f"hf://{name}", size, place.repo_id, place.revision, place.path_in_repo))
    return files


def _check_disk_space(url: str, files: list[_DatasetFile]) -> None:
    """Refuse a download that the cache has no room for, and announce any other."""
    from huggingface_hub import try_to_load_from_cache

    needed = 0
    for file in files:
        cached = try_to_load_from_cache(file.repository, file.path, revision=file.revision, repo_type="dataset")
        if not isinstance(cached, str):
            needed += file.size
    cache = Path(cache_folder()).absolute()
    existing = cache
    while not existing.exists():
        existing = existing.parent
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise UserError(
            f"{url} is {format_bytes(needed)} to download, but {cache} has {format_bytes(free)} free. "
            "Name a folder or a glob within the data set, or set HF_HOME to a larger disk."
        )
    if needed:
        log.info(f"Downloading {format_bytes(needed)} of {url} to {cache}.")
