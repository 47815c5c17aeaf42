"""Real, unrepeated text for `tokenizing.py`, from Debian's packages: python benchmarks/debian_text.py FOLDER

It writes small.jsonl, 200 MB of dictionaries and manuals topped up with C, and large.jsonl, which continues to 2 GB.
"""

import gzip
import hashlib
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import orjson

PACKAGES = {  # and the endings of the files taken from each
    "dict-gcide": (".dict.dz",),
    "dict-wn": (".dict.dz",),
    "linux-doc-6.1": (".rst.txt",),
    "python3.11-doc": (".rst.txt",),
    "perl-doc": (".pod",),
    "postgresql-doc-15": (".html",),
    "linux-source-6.1": (".c", ".h", ".S", ".dts", ".dtsi", ".json", ".yaml"),
    "dict-freedict-eng-deu": (".dict.dz",),
    "rust-doc": (".html",),
    "openjdk-17-doc": (".html",),
}
SIZES = {"small.jsonl": 200 * 10**6, "large.jsonl": 2 * 10**9}
DOCUMENT_CHARS = 4000  # about a web page's text


def members(archive: IO[bytes], endings: tuple[str, ...]) -> Iterator[bytes]:
    with tarfile.open(fileobj=archive, mode="r|*") as tar:
        for member in tar:
            if member.isfile() and member.name.endswith(".tar.xz"):
                yield from members(tar.extractfile(member), endings)
            elif member.isfile() and member.name.endswith(endings):
                content = tar.extractfile(member).read()
                yield gzip.decompress(content) if member.name.endswith(".dz") else content


def documents(folder: Path) -> Iterator[str]:
    for package, endings in PACKAGES.items():
        if not list(folder.glob(f"{package}_*.deb")):
            subprocess.run(["apt-get", "download", package], cwd=folder, check=True)
        unpack = ["dpkg-deb", "--fsys-tarfile", next(folder.glob(f"{package}_*.deb"))]
        with subprocess.Popen(unpack, stdout=subprocess.PIPE) as process:
            for content in members(process.stdout, endings):
                text, start = content.decode(errors="replace"), 0
                while start < len(text):
                    end = text.find("\n", start + DOCUMENT_CHARS) + 1 or len(text)
                    yield text[start:end]
                    start = end


def main(folder: Path) -> None:
    (folder / "debs").mkdir(parents=True, exist_ok=True)
    outputs = {(folder / name).open("wb"): size for name, size in SIZES.items()}
    seen, written = set(), 0
    for text in documents(folder / "debs"):
        if (digest := hashlib.sha256(text.encode()).digest()[:12]) not in seen:
            seen.add(digest)
            line = orjson.dumps({"text": text}) + b"\n"
            for file, size in outputs.items():
                if written < size:
                    file.write(line)
            written += len(line)
        if written >= max(SIZES.values()):
            break
    for file in outputs:
        print(f"{file.name}: {file.tell() / 1e6:,.0f} MB")
        file.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
