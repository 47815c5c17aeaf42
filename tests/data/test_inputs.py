"""Folders, globs, streams, the hub, and the command's spellings."""

import gzip
import hashlib
import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants
import pytest

from rankwise import api
from rankwise.cli import main
from rankwise.core import hub
from rankwise.errors import UserError
from tests.data.folders import columnar_file, manifest, stored_ids, texts_in
from tests.tiny import write_jsonl

COMMIT = "c" * 40
PUBLISHED = {
    "README.md": b"About these data",
    "data/b.parquet": columnar_file({"text": ["third"]}),
    "data/a.parquet": columnar_file({"text": ["first", "second"]}),
    "data/test-00000-of-00001.parquet": columnar_file({"text": ["held out"]}),
    "data/load.py": b"print()",
    "huge/a.parquet": b"",  # the hub gives its size as 2**60 bytes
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


def test_a_broken_record_on_standard_input_leaves_no_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b'{"text": "a"}\n{"te')))
    with pytest.raises(UserError, match="standard input, line 2 is not a complete"):
        tokenized("-", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_pipe_is_read_like_a_file_and_torch_is_not_imported(tmp_path):
    program = (
        "import sys; from rankwise.cli import main\n"
        "assert main(['tokenize', '-', '--tokenizer', 'bytes', '--out', 'out', '--val-fraction', '0']) == 0\n"
        "assert main(['inspect', 'out']) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    content = gzip.compress(b'{"text": "a"}\n{"text": "b"}')
    subprocess.run([sys.executable, "-c", program], input=content, cwd=tmp_path, check=True)
    assert texts_in(tmp_path / "out") == ["a", "b"]
    assert len(list((tmp_path / "out").iterdir())) == 4  # the copy of the stream is gone


@pytest.mark.parametrize("flag", ["--input_json", "--input_jsonl"])
def test_the_spellings_of_the_snellius_guides_work(flag, tmp_path):
    source = write_jsonl(tmp_path / "in.json", ["a"])
    out = tmp_path / "out"
    words = [flag, source, "--output_dir", out, "--eos_token", 0, "--num_procs", 2, "--val-fraction", 0]
    assert main(["tokenize", "--tokenizer", "bytes", *map(str, words)]) == 0
    assert stored_ids(out) == [97, 0]


class Hub(BaseHTTPRequestHandler):
    """Answers the requests that list and download the files of lab/corpus, and refuses those for lab/gated."""

    def do_GET(self):
        url = urlsplit(self.path)
        path = unquote(url.path)
        action, _, rest = path.partition("/lab/corpus")[2].strip("/").partition("/")
        name = rest.partition("/")[2]
        revision = rest.partition("/")[0]
        if "/lab/gated" in path:
            self.reply(b"", 403, **{"X-Error-Code": "GatedRepo"})
        elif "/lab/corpus" not in path:
            self.reply(b"", 404, **{"X-Error-Code": "RepoNotFound"})
        elif revision not in ("", "main", "step10", COMMIT):
            self.reply(b"", 404, **{"X-Error-Code": "RevisionNotFound"})
        elif action == "resolve":
            self.reply(PUBLISHED[name], ETag=hashlib.sha1(PUBLISHED[name]).hexdigest(), **{"X-Repo-Commit": COMMIT})
        elif action == "tree":
            self.list_folder(name, recursive="recursive=true" in url.query.lower())
        else:
            siblings = [{"rfilename": name} for name in PUBLISHED]
            self.reply(json.dumps({"id": "lab/corpus", "sha": COMMIT, "siblings": siblings}).encode())

    def list_folder(self, folder, recursive):
        entries = self.entries()
        if folder:
            entries = [entry for entry in entries if entry["path"].startswith(f"{folder}/")]
        if not recursive:
            entries = [entry for entry in entries if entry["path"].rpartition("/")[0] == folder]
        if entries:
            self.reply(json.dumps(entries).encode())
        else:
            self.reply(b"", 404, **{"X-Error-Code": "EntryNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        requested = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.reply(json.dumps([entry for entry in self.entries() if f"={entry['path']}&" in f"{requested}&"]).encode())

    def entries(self):
        listed = [{"type": "file", "path": name, "size": len(content) or 2**60} for name, content in PUBLISHED.items()]
        listed += [{"type": "directory", "path": name} for name in ("data", "huge")]
        return [entry | {"oid": COMMIT} for entry in listed]

    def reply(self, content, status=200, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def local_hub(tmp_path, monkeypatch, caplog):
    """Point the hub's client at a server on loopback, and at an empty cache."""
    caplog.set_level("INFO", "rankwise")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        huggingface_hub.close_session()  # its HTTP client reads the proxy settings only once
        yield
        server.shutdown()
        huggingface_hub.close_session()


def test_parquet_comes_from_the_hub_without_its_test_split(local_hub, tmp_path, caplog):
    assert tokenized("hf://datasets/lab/corpus/data", tmp_path / "folder") == ["first", "second", "third"]
    assert [each["name"] for each in manifest(tmp_path / "folder")["inputs"]] == ["a.parquet", "b.parquet"]
    assert "Downloading" in caplog.text
    assert "as test or validation data: hf://datasets/lab/corpus/data/test-00000" in caplog.text

    caplog.clear()
    assert tokenized("hf://datasets/lab/corpus@main/data/[b-z].*", tmp_path / "glob") == ["third"]
    assert tokenized("hf://datasets/lab/corpus/data/a.parquet", tmp_path / "file") == ["first", "second"]
    assert "Downloading" not in caplog.text


def test_a_data_set_that_is_too_large_or_missing_is_refused(local_hub, tmp_path):
    with pytest.raises(UserError, match="set HF_HOME to a larger disk"):
        tokenized("hf://datasets/lab/corpus", tmp_path / "all")
    with pytest.raises(UserError, match="did not supply hf://datasets/lab/typo"):
        tokenized("hf://datasets/lab/typo", tmp_path / "none")


def test_a_revision_is_fetched_and_then_found_offline(local_hub, monkeypatch):
    folder = hub.fetch("lab/corpus@step10", ["README.md"])
    assert (folder / "README.md").read_bytes() == PUBLISHED["README.md"]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)  # as in a job
    assert hub.fetch("lab/corpus@step10", ["README.md"]) == folder
    with pytest.raises(UserError, match="download it beforehand"):
        hub.fetch("lab/corpus", ["README.md"])


def test_the_hubs_refusals_say_what_to_do(local_hub, tmp_path):
    for name, advice in [
        ("lab/gated", "Ask for access at https://huggingface.co/lab/gated, and then run `hf auth login`"),
        ("lab/corpus@step11", "no such revision"),
        ("lab/corpus@", "no valid revision"),
        ("lab/corpus@../main", "no valid revision"),
    ]:
        with pytest.raises(UserError, match=advice):
            hub.fetch(name, ["README.md"])
    with pytest.raises(UserError, match=r"Ask for access at https://huggingface\.co/datasets/lab/gated,"):
        tokenized("hf://datasets/lab/gated", tmp_path / "none")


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
    for content, message in [(b'{"text": "a"}\n', "c.jsonl, line 2 is not a complete"), (b"", "c.jsonl is binary")]:
        (folder / "c.jsonl").write_bytes(content + bytes(500))
        with pytest.raises(UserError, match=message):
            tokenized(folder, tmp_path / "none")


def test_plain_text_where_records_are_expected_is_named(tmp_path, caplog):
    (tmp_path / "get.sh").write_text("id,body\n1,a")
    tokenized(tmp_path / "get.sh", tmp_path / "alone")
    assert "plain text" not in caplog.text
    tokenized([write_jsonl(tmp_path / "a.jsonl", ["a"]), tmp_path / "get.sh"], tmp_path / "beside")
    api.tokenize(tmp_path / "get.sh", tokenizer="bytes", out=tmp_path / "typo", text_field="bdy")
    assert caplog.text.count("are read as plain text") == 2
