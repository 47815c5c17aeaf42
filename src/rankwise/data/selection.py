"""Deciding by their names which files of a data set hold its training text.

A folder, a glob and a data set on the hub all go through these rules. Each name is a path within the data set.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum
from pathlib import PurePosixPath

from rankwise.core.console import log
from rankwise.core.terminal import escape_line
from rankwise.data.readers.input_file import COMPRESSION_SUFFIXES, KIND_OF_SUFFIX, suffix_of

HIDDEN_PREFIXES = (".", "__MACOSX")
OFFICE_LOCK_PREFIX = "~$"
# Files that lie beside the data and are none.
METADATA_NAME = re.compile(
    r"(readme|licen[cs]e|copying)(\.\w+)?|citation\.(cff|bib)|thumbs\.db|desktop\.ini|cachedir\.tag"
    r"|(dataset_infos?|dataset_dict|state|croissant)\.json|cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow"  # from `datasets`
    r"|_success|_(common_)?metadata|_(started|committed)_\w+|.*_\$folder\$"  # from Spark and Hadoop
    r"|.*\.(crc|md5|sha1|sha256|lock)|(md5|sha1|sha256)sums?(\.txt)?"
    r"|.*\.(incomplete|part|partial|crdownload|aria2|tmp|bak)|.*~",  # unfinished downloads, and backups
    re.IGNORECASE,
)
METADATA_FOLDER = re.compile(r"_temporary|_delta_log|_spark_metadata|__pycache__|.*\.incomplete")
SCRIPT_SUFFIXES = (".py", ".ipynb", ".sh", ".sbatch", ".yaml", ".yml", ".toml", ".log", ".md")
# These are mostly the words by which the hub itself recognises a data set's splits.
SPLIT_WORDS = r"(?:(?P<train>train(?:ing)?)|test(?:ing)?|val(?:id|idation)?|dev|eval(?:uation)?|h[eo]ld[-_]?out)"
SPLIT_WORD = re.compile(rf"(?<![a-z]){SPLIT_WORDS}(?![a-z])", re.IGNORECASE)
SPLIT_NAME = re.compile(rf"(?:split=)?{SPLIT_WORDS}[-_\d]*(?:\..*)?", re.IGNORECASE)
MAX_LISTED = 5


class SkipReason(Enum):
    """Why a file is left out. Each value continues the words "are skipped"."""

    NOT_DATA = "because they are not text or not data"
    HELD_OUT = "as test or validation data"
    BESIDE_PARQUET = "because the data set is read from its Parquet files"
    BESIDE_RECORDS = "as scripts or notes beside the data"
    COPY = "as copies of files that are read"
    STALE = "because they belong to another version of the data set"


class Selection:
    """The files that are still to be read, and those that have been left out."""

    def __init__(self, names: Iterable[PurePosixPath]) -> None:
        self.names = list(names)
        self._all_names = list(self.names)
        self._left_out: dict[SkipReason, list[PurePosixPath]] = defaultdict(list)

    def leave_out(self, names: Iterable[PurePosixPath], reason: SkipReason) -> None:
        """Remove these files."""
        unwanted = set(names)
        self._left_out[reason] += [name for name in self.names if name in unwanted]
        self.names = [name for name in self.names if name not in unwanted]

    def list_left_out(self) -> list[PurePosixPath]:
        return [name for names in self._left_out.values() for name in names]

    def take_back(self, names: Iterable[PurePosixPath]) -> None:
        """Read these files after all, each in its old place in the order."""
        wanted = {*self.names, *names}
        self.names = [name for name in self._all_names if name in wanted]
        for reason, left_out in self._left_out.items():
            self._left_out[reason] = [name for name in left_out if name not in wanted]

    def keep_training_data(self, data_sets: Iterable[PurePosixPath]) -> None:
        """Leave out the other splits, and what lies beside the data. `data_sets` are folders as the hub has them."""
        self.leave_out(_find_scripts(self.names), SkipReason.BESIDE_RECORDS)
        self.leave_out(find_held_out(self.names), SkipReason.HELD_OUT)
        for folder in data_sets:
            inside = [name for name in self.names if name.is_relative_to(folder)]
            others = [name for name in inside if name.suffix.lower() != ".parquet"]
            if len(others) < len(inside):  # they are pictures, scripts, or the same data in another format
                self.leave_out(others, SkipReason.BESIDE_PARQUET)

    def leave_out_compressed_copies(self) -> None:
        """Leave out a.jsonl beside a.jsonl.gz. This is for files whose contents cannot be compared yet."""
        unpacked = [name.with_suffix("") for name in self.names if name.suffix.lower() in COMPRESSION_SUFFIXES]
        self.leave_out(unpacked, SkipReason.COPY)

    def report(self, place: str, prefix: str = "") -> None:
        """Tell the user which files of `place` were left out. Each name is shown after `prefix`."""
        for reason, names in self._left_out.items():
            if not names:
                continue
            listed = list_names([f"{prefix}{name}" for name in names], MAX_LISTED)
            message = f"Files of {place} are skipped {reason.value}: {listed}."
            if reason is SkipReason.NOT_DATA:
                log.info(message)
            else:
                log.warning(f"{message} Name such files to read them.")


def list_names(names: Sequence[str], limit: int) -> str:
    """List the first names for a message, as in "a, b and 3 more"."""
    listed = ", ".join(map(escape_line, names[:limit]))
    if len(names) > limit:
        listed += f" and {len(names) - limit:,} more"
    return listed


def is_data_name(name: PurePosixPath) -> bool:
    """Decide whether a file may hold documents."""
    if name.name.startswith((*HIDDEN_PREFIXES, OFFICE_LOCK_PREFIX)) or METADATA_NAME.fullmatch(name.name):
        return False
    return not any(map(METADATA_FOLDER.fullmatch, name.parts[:-1]))


def find_held_out(names: Sequence[PurePosixPath]) -> list[PurePosixPath]:
    """Return the test and validation files, unless there are no others."""
    if not names:
        return []
    # Only the part in which the names differ counts, so that a word in the data set's own name does not.
    shared = len(PurePosixPath(os.path.commonpath([name.parent for name in names])).parts)
    splits = {name: _find_split(name.parts[shared:]) for name in names}
    has_training_split = any(split and split["train"] for split in splits.values())
    held_out = []
    for name, split in splits.items():
        if split is None or split["train"]:
            continue
        # Among plain texts, the word may be part of a title, as in "the-acid-test.txt".
        if has_training_split or _holds_records(name) or split.re is SPLIT_NAME:
            held_out.append(name)
    if len(held_out) == len(names):
        return []
    return held_out


def _find_split(parts: Sequence[str]) -> re.Match[str] | None:
    """Find the word that names a file's split: the whole name of a folder or of the file, or else the last one."""
    for part in parts:
        match = SPLIT_NAME.fullmatch(part)
        if match:
            return match
    matches = list(SPLIT_WORD.finditer("/".join(parts)))
    if not matches:
        return None
    return matches[-1]


def _holds_records(name: PurePosixPath) -> bool:
    return suffix_of(name.name) in KIND_OF_SUFFIX


def _find_scripts(names: Sequence[PurePosixPath]) -> list[PurePosixPath]:
    """Return the scripts and notes beside files of records. In a corpus of code or of Markdown, there are none."""
    scripts = [name for name in names if name.suffix.lower() in SCRIPT_SUFFIXES]
    if len(scripts) > sum(map(_holds_records, names)):
        return []
    return scripts
