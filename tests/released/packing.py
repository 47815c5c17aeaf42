"""Keeping a release's folders in git, without the paths and names of the machine that recorded them."""

import hashlib
import json
import os
import re
import sys
from pathlib import Path

import rankwise

HOME, PYTHON = "/home/student", "/opt/venv/bin/python"  # in place of the working folder and the interpreter


def local_paths(home):
    """Return the stand-ins for the working folder, the interpreter and the installed packages."""
    packages = "/opt/venv/lib/site-packages"
    paths = {home: HOME, sys.executable: PYTHON, Path(rankwise.__file__).parent.parent: packages}
    return paths | {path: packages for path in sys.path if path.endswith("site-packages")}


def is_text(path):
    return path.suffix not in (".npy", ".pt", ".safetensors", ".tokens", ".chats")


def swapped(text, swaps):
    for pattern, stand_in in swaps.items():
        text = re.sub(pattern, stand_in, text)
    return text


def pack(home, out, swaps):
    """Git keeps no empty folders and no times, and a link that dangles breaks copies. So unstored.json lists those."""
    unstored = {"folders": [], "links": {}, "modified_ns": {}}
    for path in sorted(home.rglob("*")):
        name = swapped(str(path.relative_to(home)), swaps)
        if name.startswith("."):
            continue
        if path.is_symlink():
            unstored["links"][name] = swapped(str(path.readlink()), swaps)
        elif path.is_dir():
            unstored["folders"].append(name)
            (out / name).mkdir(parents=True)
        else:
            unstored["modified_ns"][name] = path.stat().st_mtime_ns
            content = path.read_bytes()
            (out / name).write_bytes(swapped(content.decode(), swaps).encode() if is_text(path) else content)
    (out / "unstored.json").write_text(json.dumps(unstored, indent=1) + "\n")
    renew_checksums(out)


def unpack(release, home):
    """As it was recorded, but at home in `home` and with this interpreter."""
    unstored = json.loads((release / "unstored.json").read_text())
    for name in unstored["folders"]:
        (home / name).mkdir(parents=True)
    for name, target in unstored["links"].items():
        (home / name).symlink_to(target.replace(HOME, str(home)))
    for name, modified in unstored["modified_ns"].items():
        content = (release / name).read_bytes()
        if is_text(release / name):
            content = content.replace(HOME.encode(), bytes(home)).replace(PYTHON.encode(), os.fsencode(sys.executable))
        (home / name).write_bytes(content)
        os.utime(home / name, ns=(modified, modified))
    renew_checksums(home)


def renew_checksums(folder):
    """A checkpoint's manifest holds the run's paths, so its checksum changes with them. docs/formats.md defines it."""
    for path in folder.glob("**/checkpoints/step-*/manifest.json"):
        manifest = json.loads(path.read_text())
        if "run" in manifest:
            del manifest["sha256"]
            checksum = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
            path.write_text(json.dumps(manifest | {"sha256": checksum}, indent=1) + "\n")
