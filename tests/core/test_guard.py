"""No kind of write reaches a folder that has taken the place of the one that a job holds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rankwise.core import files, guard, lock

WRITES = {
    "create": lambda out: (out / "new").write_text("ours"),
    "append": lambda out: files.append_jsonl(out / "file", {}),
    "replace": lambda out: files.write_atomic(out / "file", "ours"),
    "open in place": lambda out: os.open(os.fsencode(out / "file"), os.O_RDWR),
    "touch": lambda out: (out / "file").touch(),
    "unlink": lambda out: (out / "file").unlink(missing_ok=True),
    "rename": lambda out: (out / "file").rename(out.parent / "taken"),
    "link": lambda out: (out / "new").hardlink_to(out / "file"),
    "symlink": lambda out: (out / "new").symlink_to("file"),
    "copy": lambda out: shutil.copyfile(__file__, out / "file"),
    "mkdir": lambda out: (out / "a/b").mkdir(parents=True, exist_ok=True),
    "rmdir": lambda out: (out / "inner").rmdir(),
    "rmtree": lambda out: shutil.rmtree(out / "inner", ignore_errors=True),
    "by a relative path": lambda out: Path("x/../out/new").touch(),
}


def move(out):
    subprocess.run(["mv", out, out.with_name("moved")], check=True)


def delete(out):
    subprocess.run(["rm", "-r", out], check=True)


def empty(out):
    subprocess.run(["find", out, "-mindepth", "1", "-delete"], check=True)


def restore_from_copy(out):
    subprocess.run("cp -a out copy && rm -r out && mv copy out", shell=True, cwd=out.parent, check=True)


def start_other_job(out):
    subprocess.run(
        "mkdir -p out/inner x && echo theirs | tee out/file >out/.lock", shell=True, cwd=out.parent, check=True
    )


def describe(out):
    return {path: path.lstat().st_ctime_ns for path in [out, *out.rglob("*")]}


@pytest.mark.parametrize("take_away", [move, delete, empty, restore_from_copy])
def test_nothing_is_written_to_the_folder_of_the_next_job(take_away, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = tmp_path / "out"
    with lock.claim(out):
        take_away(out)
        start_other_job(out)
        before = describe(out)
        for write in WRITES.values():
            with pytest.raises(guard.WriteRefused):
                write(out)
        (tmp_path / "out-2").write_text("a name that only begins alike")
    assert describe(out) == before
    assert (out / "file").read_text() == "theirs\n"
    (out / "file").write_text("afterwards the folder is like any other")


@pytest.mark.parametrize(("take_away", "message"), [(move, r"out was moved to .*moved"), (delete, "out was deleted")])
def test_a_lost_folder_is_not_made_again_and_the_error_says_where_it_went(take_away, message, tmp_path):
    def work():
        with lock.claim(tmp_path / "out"), lock.claim(tmp_path / "out/part"):
            take_away(tmp_path / "out")
            (tmp_path / "out/part/checkpoints").mkdir(parents=True)

    with pytest.raises(guard.FolderLost, match=message) as lost:
        work()
    assert lost.value.verdict.cause == "folder-lost"
    assert not (tmp_path / "out").exists()


def test_a_link_may_lead_to_the_moved_folder_but_not_to_another(tmp_path):
    out = tmp_path / "out"
    with lock.claim(out):
        move(out)
        subprocess.run(["ln", "-s", "moved", out], check=True)
        (out / "file").write_text("ours")
        subprocess.run(["ln", "-sfn", ".", out], check=True)
        with pytest.raises(guard.WriteRefused):
            (out / "file").write_text("ours")


def test_no_row_is_added_if_the_folder_is_replaced_just_after_the_check(tmp_path, monkeypatch):
    real_open = Path.open

    def replace_and_open(path, mode):
        with monkeypatch.context() as unguarded:
            unguarded.setattr(guard, "check", lambda _: None)
            move(path.parent)
            start_other_job(path.parent)
            return real_open(path, mode)

    with lock.claim(tmp_path / "out"), monkeypatch.context() as patch:
        patch.setattr(Path, "open", replace_and_open)
        with pytest.raises(guard.WriteRefused):
            files.append_jsonl(tmp_path / "out/file", {})
    assert (tmp_path / "out/file").read_text() == "theirs\n"


def test_a_child_that_starts_too_late_holds_the_folder_of_its_parent(tmp_path):
    out = tmp_path / "out"
    with lock.claim(out):
        variables = os.environ | guard.child_variables()
        move(out)
        start_other_job(out)
        program = "import rankwise.core.guard; open('out/file', 'w')"
        child = subprocess.run([sys.executable, "-c", program], env=variables, cwd=tmp_path, capture_output=True)
    assert b"WriteRefused" in child.stderr
    assert (out / "file").read_text() == "theirs\n"
