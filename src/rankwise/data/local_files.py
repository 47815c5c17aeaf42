"""Finding the files with training text in a folder or a glob.

Beside the rules for names in `selection.py`, this uses what tools leave on the disk: their lists of files, their
caches, and the first records of files that may be copies.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PurePosixPath

from rankwise.core import files
from rankwise.core.console import log
from rankwise.data.readers.base import BrokenRecord
from rankwise.data.readers.input_file import COMPRESSION_SUFFIXES, FileKind, InputFile, InputFormat, NotText, identify
from rankwise.data.records import open_reader
from rankwise.data.selection import HIDDEN_PREFIXES, MAX_LISTED, Selection, SkipReason, is_data_name, list_names
from rankwise.errors import UserError, ignore
from rankwise.store.tokens import TokenFolder

HUB_SHARD_NAME = re.compile(r".*-\d{5}-of-\d{5}(-\w+)?\.parquet")
COMPARED_RECORDS = 3
# Of several copies, the first in this order is read. It is the fastest and the most exact.
PREFERRED_KINDS = (FileKind.PARQUET, FileKind.ARROW, FileKind.JSON_LINES, FileKind.JSON, FileKind.CSV, FileKind.TEXT)

FileCounts = Counter[tuple[str, int]]  # by the name of a file, without its folder, and its size


def select_files(
    place: str, root: Path, matches: list[Path], out: Path, given_format: InputFormat | None, earlier: FileCounts
) -> list[InputFile]:
    """Return the files to read at or below `matches`, which are in `root`. Tell the user which ones are skipped.

    `earlier` has the files that `out` was started with. Those are not skipped, so the same command goes on working.
    """
    # A glob's ** matches both a folder and its files, so a file may come twice.
    paths = dict.fromkeys(path for match in matches for path in _walk(match, out))
    selection = Selection(PurePosixPath(path.relative_to(root)) for path in paths)
    not_data = {name for name in selection.names if not is_data_name(name)}
    matched = {PurePosixPath(match.relative_to(root)) for match in matches}
    if not matched <= not_data:  # a glob that matches only metadata, such as **/README.md, asks for those files
        selection.leave_out(not_data, SkipReason.NOT_DATA)
        _follow_tools(selection, root)
    selection.keep_training_data(_find_hub_downloads(selection.names, root))

    sources = {}
    for name in selection.names:
        with ignore(NotText):
            sources[name] = identify(root / name, given_format=given_format)
    selection.leave_out(set(selection.names) - set(sources), SkipReason.NOT_DATA)
    selection.leave_out(_find_copies(sources), SkipReason.COPY)

    kept = _find_earlier_inputs(selection, root, earlier)
    if kept:
        selection.take_back(kept)
        sources |= {name: identify(root / name, given_format=given_format) for name in kept}
        log.warning(
            f"{out} was started with files that rankwise now skips, such as test data or copies, so it keeps them: "
            f"{list_names([str(name) for name in kept], MAX_LISTED)}. For tokens without them, give another --out."
        )
    selection.report(place)
    return [sources[name] for name in selection.names]


def _find_earlier_inputs(selection: Selection, root: Path, earlier: FileCounts) -> list[PurePosixPath]:
    """Return the files that are left out now, but that an earlier version of rankwise has read."""
    if not earlier:
        return []
    missing = earlier - Counter(_name_and_size(root / name) for name in selection.names)
    found = []
    for name in selection.list_left_out():
        with ignore(FileNotFoundError):  # a broken link
            key = _name_and_size(root / name)
            if missing[key] > 0:
                missing[key] -= 1
                found.append(name)
    return found


def _name_and_size(path: Path) -> tuple[str, int]:
    return path.name, path.stat().st_size


def _walk(path: Path, out: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files at or below `path`, sorted by name, without hidden ones and without the folder `out`."""
    if not path.is_dir():
        yield path
        return
    real_path = path.resolve()
    if real_path == out or real_path in ancestors:  # a symbolic link may lead back up
        return
    for child in sorted(path.iterdir(), key=lambda child: child.name):
        if not child.name.startswith(HIDDEN_PREFIXES):
            yield from _walk(child, out, ancestors | {real_path})


def _group_by_folder(names: list[PurePosixPath]) -> dict[PurePosixPath, list[PurePosixPath]]:
    """Return the files at any depth below each folder."""
    below = defaultdict(list)
    for name in names:
        for folder in name.parents:
            below[folder].append(name)
    return below


def _follow_tools(selection: Selection, root: Path) -> None:
    """Leave out the files that are not data according to the tool that wrote their folder."""
    not_data = []
    stale = []
    for folder, names in _group_by_folder(selection.names).items():
        path = root / folder
        if folder.parts and TokenFolder(path).is_job():
            not_data += names
        elif (path / "blobs").is_dir() and (path / "snapshots").is_dir():  # a repository in the hub's cache
            snapshots = folder / "snapshots"
            current = snapshots / _find_current_snapshot(path)
            not_data += [name for name in names if not name.is_relative_to(snapshots)]
            stale += [name for name in names if not name.is_relative_to(current)]
        elif (path / "downloads").is_dir() and any(path.rglob("dataset_info.json")):  # the cache of `datasets`
            not_data += [name for name in names if name.is_relative_to(folder / "downloads")]
        else:
            stale += _find_unlisted(root, folder, names)
    selection.leave_out(not_data, SkipReason.NOT_DATA)
    selection.leave_out(stale, SkipReason.STALE)


def _find_current_snapshot(repository: Path) -> str:
    """Return the name of the only snapshot, or else of the one that holds the branch main."""
    snapshots = [path.name for path in (repository / "snapshots").glob("[!.]*")]
    if len(snapshots) == 1:
        return snapshots[0]
    main = repository / "refs" / "main"
    if not main.is_file():
        raise UserError(f"{repository} holds {len(snapshots)} versions. Name one folder in {repository / 'snapshots'}.")
    return main.read_text("ascii", "replace").strip()


def _find_unlisted(root: Path, folder: PurePosixPath, names: list[PurePosixPath]) -> list[PurePosixPath]:
    """Return the files that `save_to_disk` did not list in the folder. An earlier call or a `map` has left them."""
    match _read_listing(root / folder / "state.json"):
        case {"_data_files": list(entries)}:
            listed = {str(entry.get("filename")) for entry in entries if isinstance(entry, dict)}
            missing = sorted(name for name in listed if not (root / folder / name).exists())
            if missing:
                log.warning(f"{root / folder} lacks {list_names(missing, 3)}, which state.json lists. Copy it again.")
            return [name for name in names if name.parent == folder and name.name not in listed]
    match _read_listing(root / folder / "dataset_dict.json"):
        case {"splits": list(splits)}:
            return [name for name in names if name.relative_to(folder).parts[0] not in splits]
    return []


def _read_listing(path: Path) -> object:
    """Read a file of `datasets`. Another program's file may have the same name and any content."""
    with ignore(UserError, RecursionError):
        if path.is_file():
            return files.read_json(path)
    return None


def _find_hub_downloads(names: list[PurePosixPath], root: Path) -> set[PurePosixPath]:
    """Return the folders that hold one data set as the hub has it."""
    parquet_names = [name for name in names if name.suffix.lower() == ".parquet"]
    downloads = set()
    for folder, inside in _group_by_folder(parquet_names).items():
        path = (root / folder).absolute()
        has_shards = any(name.parent in (folder, folder / "data") for name in inside if _is_hub_shard(name))
        if has_shards or path.parent.name == "snapshots" or (path / ".cache" / "huggingface").is_dir():
            downloads.add(folder)
    return downloads


def _is_hub_shard(name: PurePosixPath) -> bool:
    return bool(HUB_SHARD_NAME.fullmatch(name.name))


def _find_copies(sources: dict[PurePosixPath, InputFile]) -> Iterator[PurePosixPath]:
    """Yield each file that has the name and the first texts of another, in another format or compression."""
    namesakes = defaultdict(list)
    for name in sources:
        plain = name.with_suffix("") if name.suffix.lower() in COMPRESSION_SUFFIXES else name
        namesakes[plain.parent, plain.stem].append(name)
    for names in namesakes.values():
        if len(names) == 1:
            continue
        names.sort(key=lambda name: (PREFERRED_KINDS.index(sources[name].kind), sources[name].is_compressed))
        openings = []
        for name in names:
            opening = _read_opening(sources[name])
            if opening and opening in openings:
                yield name
            openings.append(opening)


def _read_opening(source: InputFile) -> list[str]:
    """Return the longest text in each of a file's first records. Unlike the other values, it survives a conversion."""
    with ignore(UserError), open_reader(source.quietly()) as reader:
        records = islice(reader, COMPARED_RECORDS)
        return [_find_longest_text(record) for record in records if not isinstance(record, BrokenRecord)]
    return []


def _find_longest_text(record: object) -> str:
    texts = [""]
    pending = [record]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            texts.append(value)
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list):
            pending += value
    return max(texts, key=lambda text: (len(text), text))
