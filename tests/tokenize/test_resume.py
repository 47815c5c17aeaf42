"""However a job is shared out or interrupted, it ends with the same shards, or is refused."""

import gzip
import json
import os
import shutil
from pathlib import Path

import pytest

from rankwise import api
from rankwise.cli import main
from rankwise.data.tokenizer import load_tokenizer
from rankwise.errors import JobFailed, UserError
from rankwise.tokenize.engine import Engine
from tests.data.folders import IN_SMALL_PARTS, manifest, open_path, shards, stored_ids, use_small_parts
from tests.tiny import snapshot, write_corpus


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    use_small_parts(monkeypatch)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # it only matters when the power fails


@pytest.fixture
def corpus(tmp_path):
    """Write a file that is cut into parts, and one that can only be read from its start. They have 180 documents."""
    (tmp_path / "in").mkdir()
    write_corpus(tmp_path / "in/a.jsonl", 120)
    (tmp_path / "in/b.gz").write_bytes(gzip.compress(write_corpus(tmp_path / "b", 60, seed=1).read_bytes()))
    return tmp_path / "in"


@pytest.fixture
def encoded(monkeypatch):
    """Return a list that collects the texts that reach the tokenizer."""
    seen = []
    encode = Engine.encode

    def recording_encode(self, texts, check_seed):
        seen.extend(texts)
        return encode(self, texts, check_seed)

    monkeypatch.setattr(Engine, "encode", recording_encode)
    return seen


def tokenize(corpus, name="out", **options):
    api.tokenize(corpus, out=corpus.parent / name, **{"tokenizer": "bytes", "val_fraction": 0.1} | options)
    return corpus.parent / name


def interrupt(corpus, name, renames):
    """Tokenize, but stop after so many renames, by which each step takes effect. Returns False if it finished first."""
    replace = Path.replace
    renamed = []

    def interrupting_replace(self, target):
        if len(renamed) == renames:
            raise KeyboardInterrupt
        renamed.append(target)
        return replace(self, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", interrupting_replace)
        try:
            tokenize(corpus, name)
        except KeyboardInterrupt:
            return True
    return False


def assert_same_folder(folder, expected):
    assert shards(folder) == shards(expected)
    assert manifest(folder) == manifest(expected)


def test_the_stream_is_the_same_for_any_workers_and_parts(corpus, monkeypatch):
    one_worker = tokenize(corpus, "one", workers=1)
    assert_same_folder(tokenize(corpus, "five", workers=5), one_worker)
    assert len(manifest(one_worker)["train"]) > 1

    monkeypatch.undo()
    one_part = tokenize(corpus, "one part")
    assert len(manifest(one_part)["train"]) == 1
    assert stored_ids(one_part, "train") == stored_ids(one_worker, "train")
    assert stored_ids(one_part, "val") == stored_ids(one_worker, "val")


def test_stopped_at_any_step_it_resumes_from_the_last_complete_shard(corpus, encoded):
    expected = tokenize(corpus, "expected")
    redone = []  # the number of documents that each resume encodes
    step = 0
    while interrupt(corpus, f"out-{step}", step):
        with pytest.raises(UserError, match=r"half written|matches no file|holds no manifest"):
            open_path(corpus.parent / f"out-{step}")
        encoded.clear()
        out = tokenize(corpus, f"out-{step}")
        assert_same_folder(out, expected)
        assert {path.name for path in out.iterdir()} == {path.name for path in expected.iterdir()}
        redone.append(len(encoded))
        step += 1
    assert redone == sorted(redone, reverse=True)
    assert redone[0] == 180
    assert redone[-1] == 0
    assert len(set(redone)) == len(manifest(expected)["train"]) + 1  # every shard saves some work


@pytest.mark.slow
def test_killed_again_and_again_it_ends_with_the_same_shards(tmp_path, start, caplog):
    source = write_corpus(tmp_path / "in.jsonl", 1500)
    out = tmp_path / "out"
    work = out / "tokenize.unfinished"
    words = ["tokenize", source, "--tokenizer", "bytes", "--val-fraction", 0.1, "--out", out]
    for part in ("part-00001", "part-00004"):
        start(*words, program=IN_SMALL_PARTS).until((work / part).exists, pause=0.002).kill()
    first_written = (work / "part-00000/train-0.tokens").stat().st_mtime_ns
    with pytest.raises(UserError, match="half written"):
        api.inspect(out)

    caplog.set_level("INFO", "rankwise")
    tokenize(source, workers=3)
    assert "Resuming after" in caplog.text
    assert (out / "train-00000.npy").stat().st_mtime_ns == first_written
    assert shards(out) == shards(tokenize(source, "expected"))


@pytest.mark.parametrize("finished", [False, True])
def test_changed_input_or_settings_are_refused_and_a_copy_is_not(corpus, finished, tmp_path):
    if finished:
        tokenize(corpus)
    else:
        assert interrupt(corpus, "out", 8)
    definition = json.loads(load_tokenizer("bytes").definition) | {"normalizer": {"type": "Lowercase"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    for options, message in [
        ({"tokenizer": tmp_path / "tokenizer.json"}, "another tokenizer, bytes"),
        ({"eos": 0}, "--eos 256, not 0"),
        ({"val_fraction": 0.2}, "--val-fraction 0.1, not 0.2"),
    ]:
        with pytest.raises(UserError, match=message):
            tokenize(corpus, **options)
    original = (corpus / "a.jsonl").read_bytes()
    for changed, message in [(original + b"\n", "a.jsonl of"), (original.replace(b"cat", b"cot", 1), "has changed")]:
        (corpus / "a.jsonl").write_bytes(changed)
        with pytest.raises(UserError, match=f"other input.*{message}"):
            tokenize(corpus)
    (corpus / "a.jsonl").write_bytes(original)
    assert shards(tokenize(shutil.copytree(corpus, tmp_path / "copy"))) == shards(tokenize(corpus, "expected"))


def stop_at_broken_record(corpus):
    """Put a broken record near the end of the first file, and let it stop the job. Returns the file's other lines."""
    lines = (corpus / "a.jsonl").read_bytes().splitlines(keepends=True)
    (corpus / "a.jsonl").write_bytes(b"".join([*lines[:110], b'{"text": 7}\n', *lines[110:]]))
    with pytest.raises(UserError, match=r"a.jsonl, line 111: 'text' is 7.*--skip-bad.*are kept"):
        tokenize(corpus)
    return lines


def test_skipping_a_broken_record_keeps_the_work_before_it(corpus, encoded, caplog):
    stop_at_broken_record(corpus)
    encoded.clear()
    out = tokenize(corpus, skip_bad=True)
    assert len(encoded) < 130
    assert manifest(out)["skipped_records"] == 1
    assert caplog.text.count("Skipped: ") == 1
    assert shards(out) == shards(tokenize(corpus, "expected", skip_bad=True))


def test_fixing_a_broken_record_keeps_the_work_before_it(corpus, encoded):
    lines = stop_at_broken_record(corpus)
    (corpus / "a.jsonl").write_bytes(b"".join(lines))
    encoded.clear()
    out = tokenize(corpus)
    assert len(encoded) < 130
    assert manifest(out)["skipped_records"] == 0
    assert shards(out) == shards(tokenize(corpus, "expected"))


def test_a_fix_that_changes_earlier_text_has_it_tokenized_again(corpus, encoded):
    lines = stop_at_broken_record(corpus)
    (corpus / "a.jsonl").write_bytes(b"".join(lines[1:]))
    encoded.clear()
    out = tokenize(corpus)
    assert len(encoded) == 179
    assert shards(out) == shards(tokenize(corpus, "expected"))


def test_a_shard_lost_from_unfinished_work_is_made_again(corpus):
    interrupt(corpus, "out", 8)
    os.truncate(corpus.parent / "out/tokenize.unfinished/part-00000/train-0.tokens", 10)
    assert shards(tokenize(corpus)) == shards(tokenize(corpus, "expected"))


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site.toml").write_text('partition = "gpu"\ngpus_per_node = 2\ngres = "gpu:a6000"')
    return tmp_path / "site.toml"


def test_a_dry_run_prints_two_cpu_scripts_and_writes_nothing(corpus, capsys):
    before = snapshot(corpus.parent)
    words = ["tokenize", corpus, "--tokenizer", "bytes", "--out", corpus.parent / "out", "--workers", 16]
    assert main([*map(str, words), "--site", "snellius-h100", "--dry-run"]) == 0
    array, merge = capsys.readouterr().out.split("#!/bin/bash")[1:]
    assert all(f"#SBATCH --{option}\n" in array for option in ("array=0-2", "partition=rome", "cpus-per-task=16"))
    assert "--array" not in merge
    assert "--gpus" not in array + merge
    assert "--gres" not in array + merge
    assert snapshot(corpus.parent) == before
    assert not (corpus.parent / "out").exists()


@pytest.mark.slow
@pytest.mark.slurm
def test_an_array_gives_the_same_shards_through_a_lost_task_and_a_broken_record(corpus, site, slurm, capsys):
    with (corpus / "a.jsonl").open("a") as file:
        file.write('{"text": "torn')
    out = corpus.parent / "a b 'c' $d %a é"
    submitted = api.submit_tokenizing(corpus, tokenizer="bytes", out=out, val_fraction=0.1, queueing=api.Queueing(site))
    slurm.run("scancel", f"{int(submitted.job_id) - 1}_0")
    with pytest.raises(UserError, match=r"already (queued|running)"):
        tokenize(corpus, out.name)
    with pytest.raises(JobFailed, match=r"not finished.*a.jsonl, line 121 is not a complete JSON object"):
        api.wait_for_tokens(out)
    assert [status.state for status in api.status(out)] == ["failed"]
    assert not api.stop(out)
    assert "line 121 is not a complete JSON object" in api.doctor(out).summary

    words = ["tokenize", corpus, "--tokenizer", "bytes", "--out", out, "--val-fraction", 0.1, "--skip-bad"]
    assert main([*map(str, words), "--site", str(site), "--wait"]) == 0
    assert "1 broken skipped" in capsys.readouterr().out
    assert_same_folder(out, tokenize(corpus, "expected", skip_bad=True))
    assert not (out / "tokenize.unfinished").exists()


def test_a_file_that_no_flag_can_skip_may_be_removed_with_the_work_kept(corpus, encoded):
    (corpus / "c.csv").write_text("text,text\na,b\n")
    with pytest.raises(UserError, match="more than one column"):
        tokenize(corpus, skip_bad=True)
    (corpus / "c.csv").unlink()
    encoded.clear()
    out = tokenize(corpus)
    assert len(encoded) < 100
    assert shards(out) == shards(tokenize(corpus, "expected"))


def test_a_lost_list_of_the_last_renames_is_named(corpus):
    out = corpus.parent / "out"
    replace = Path.replace

    def move_one_shard(self, target):
        if any(out.glob("train-*.npy")):
            raise KeyboardInterrupt
        return replace(self, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", move_one_shard)
        tokenize(corpus)
    renames = out / "tokenize.unfinished/ending.json"
    renames.rename(corpus.parent / "copy")
    with pytest.raises(UserError, match=r"ending\.json is lost"):
        tokenize(corpus)
    (corpus.parent / "copy").rename(renames)
    assert_same_folder(tokenize(corpus), tokenize(corpus, "undisturbed"))
