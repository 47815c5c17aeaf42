"""Folders, globs, streams, the hub, and the command's spellings."""

import gzip
import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow
import pytest

from rankwise import api
from rankwise.cli import main
from rankwise.errors import UserError
from tests.data.folders import manifest, stored, texts_in
from tests.data.test_documents import columnar
from tests.tiny import rankwise, write_jsonl

COMMIT = "c" * 40
PUBLISHED = {
    "README.md": b"About these data",
    "data/b.parquet": columnar(pyarrow.table({"text": ["third"]}), "parquet"),
    "data/a.parquet": columnar(pyarrow.table({"text": ["first", "second"]}), "parquet"),
    "data/test-00000-of-00001.parquet": columnar(pyarrow.table({"text": ["held out"]}), "parquet"),
    "data/load.py": b"print()",
    "huge/a.parquet": b"",
}


def tokenized(inputs, out):
    api.tokenize(inputs, tokenizer="bytes", out=out, val_fraction=0)
    return texts_in(out)


def test_a_folder_is_read_in_order_without_what_only_describes_it(tmp_path):
    folder = tmp_path / "data [v1]"
    (folder / "b").mkdir(parents=True)
    (folder / "b/loop").symlink_to(folder)
    contents = {"c.csv": b"text\nfourth", "b/2.txt": b"third", "b/10.txt": b"second", "a.json": b'["first"]'}
    extras = {"README.md": b"no", ".hidden": b"no", "state.json": b"{}", "logo.png": b"\x89PNG", "empty.jsonl": b""}
    for name, content in (contents | extras).items():
        (folder / name).write_bytes(content)
    for _ in range(2):  # the second time, its own output is in there
        assert tokenized(folder, folder / "tokens") == ["first", "second", "third", "fourth"]
    assert tokenized([folder / "c.csv", folder / "b/*.txt"], tmp_path / "glob") == ["fourth", "second", "third"]
    assert tokenized(folder / "README.md", tmp_path / "named") == ["no"]
    with pytest.raises(UserError, match=r"no file .*\*.parquet"):
        tokenized(folder / "*.parquet", tmp_path / "none")


def test_a_name_that_is_not_utf8_is_a_name(tmp_path):
    assert tokenized(write_jsonl(tmp_path / os.fsdecode(b"caf\xe9.jsonl"), ["a"]), tmp_path / "out") == ["a"]


def test_a_name_that_begins_with_a_tilde_is_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert tokenized(write_jsonl(tmp_path / "~notes.jsonl", ["a"]).name, tmp_path / "out") == ["a"]


def test_standard_input_is_a_file_like_any_other_and_torch_is_not_imported(tmp_path):
    def pipe(content):
        program = "import sys; from rankwise.cli import main; sys.exit(main() or main(['inspect', 'out']) or "
        words = ["tokenize", "-", "--tokenizer", "bytes", "--out", "out", "--val-fraction", "0"]
        command = [sys.executable, "-c", program + "'torch' in sys.modules)", *words]
        return subprocess.run(command, input=content, capture_output=True, cwd=tmp_path)

    assert b"standard input, line 2 is not a whole" in pipe(b'{"text": "a"}\n{"te').stderr
    assert not (tmp_path / "out").exists()
    assert pipe(gzip.compress(b'{"text": "a"}\n{"text": "b"}')).returncode == 0
    assert texts_in(tmp_path / "out") == ["a", "b"]
    assert len(list((tmp_path / "out").iterdir())) == 4  # the copy is gone


@pytest.mark.parametrize("flag", ["--input_json", "--input_jsonl"])
def test_the_spellings_of_the_snellius_guides_work(flag, tmp_path):
    source, out = write_jsonl(tmp_path / "in.json", ["a"]), tmp_path / "out"
    words = [flag, source, "--output_dir", out, "--eos_token", 0, "--num_procs", 2, "--val-fraction", 0]
    assert main(["tokenize", "--tokenizer", "bytes", *map(str, words)]) == 0
    assert stored(out) == [97, 0]


class Hub(BaseHTTPRequestHandler):
    """The calls that list and download the files of the data set lab/corpus."""

    def do_GET(self):
        path, query = unquote(urlsplit(self.path).path), urlsplit(self.path).query
        action, _, rest = path.partition("/lab/corpus")[2].strip("/").partition("/")
        name = rest.partition("/")[2]
        if "/lab/corpus" not in path:
            self.reply(b"", 404, **{"X-Error-Code": "RepoNotFound"})
        elif action == "resolve":
            self.reply(PUBLISHED[name], ETag=hashlib.sha1(PUBLISHED[name]).hexdigest(), **{"X-Repo-Commit": COMMIT})
        elif action == "tree":
            entries = [entry for entry in self.entries() if entry["path"].startswith(name and f"{name}/")]
            if "recursive=true" not in query.lower():
                entries = [entry for entry in entries if entry["path"].rpartition("/")[0] == name]
            if entries:
                self.reply(json.dumps(entries).encode())
            else:
                self.reply(b"", 404, **{"X-Error-Code": "EntryNotFound"})
        else:
            self.reply(json.dumps({"id": "lab/corpus", "sha": COMMIT}).encode())

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.reply(json.dumps([entry for entry in self.entries() if f"={entry['path']}&" in f"{asked}&"]).encode())

    def entries(self):
        listed = [{"type": "file", "path": name, "size": len(content) or 2**60} for name, content in PUBLISHED.items()]
        listed += [{"type": "directory", "path": name} for name in ("data", "huge")]
        return [entry | {"oid": COMMIT} for entry in listed]

    def reply(self, content, status=200, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_parquet_comes_from_the_hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1", "HF_HUB_OFFLINE": "0"}
        env |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1"}

        def fetch(path, out, status=0):
            words = [f"hf://datasets/{path}", "--tokenizer", "bytes", "--val-fraction", 0, "--out", tmp_path / out]
            return rankwise("tokenize", *words, env=env, status=status).err

        try:
            said = fetch("lab/corpus/data", "folder")
            assert "Downloading" in said
            assert "as test or validation data: hf://datasets/lab/corpus/data/test-00000" in said
            assert "Downloading" not in fetch("lab/corpus@main/data/[b-z].*", "glob")
            fetch("lab/corpus/data/a.parquet", "file")
            assert "set HF_HOME to a larger disk" in fetch("lab/corpus", "all", 2)
            assert "did not supply hf://datasets/lab/typo" in fetch("lab/typo", "none", 2)
        finally:
            server.shutdown()
    found = [texts_in(tmp_path / out) for out in ("folder", "glob", "file")]
    assert found == [["first", "second", "third"], ["third"], ["first", "second"]]
    assert [each["name"] for each in manifest(tmp_path / "folder")["inputs"]] == ["a.parquet", "b.parquet"]


def test_a_glob_leaves_out_readmes_and_its_own_output(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    (tmp_path / "README.md").write_text("about")
    for _ in range(2):
        assert tokenized(tmp_path / "**", tmp_path / "tokens") == ["text"]
    assert tokenized(tmp_path / "**/README.*", tmp_path / "readmes") == ["about"]
    assert tokenized(tmp_path / "*.txt", tmp_path) == ["text"]


def test_a_folder_leaves_out_binary_files_but_not_damaged_data(tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    (folder / "a.webp").write_bytes(hashlib.shake_128().digest(5000))
    (folder / "b.txt").write_text("text")
    assert tokenized(folder, tmp_path / "out") == ["text"]
    for content, message in [(b'{"text": "a"}\n', "c.jsonl, line 2 is not a whole"), (b"", "c.jsonl is binary")]:
        (folder / "c.jsonl").write_bytes(content + bytes(500))
        with pytest.raises(UserError, match=message):
            tokenized(folder, tmp_path / "none")


def test_plain_text_where_records_are_expected_is_named(tmp_path, caplog):
    (tmp_path / "get.sh").write_text("id,body\n1,a")
    tokenized(tmp_path / "get.sh", tmp_path / "alone")
    assert "plain text" not in caplog.text
    tokenized([write_jsonl(tmp_path / "a.jsonl", ["a"]), tmp_path / "get.sh"], tmp_path / "beside")
    api.tokenize(tmp_path / "get.sh", tokenizer="bytes", out=tmp_path / "typo", text_field="bdy")
    assert caplog.text.count("Taken whole as plain text") == 2
