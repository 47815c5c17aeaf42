"""However a job is shared out or interrupted, it ends with the same shards, or is refused."""

import gzip
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from rankwise import api
from rankwise.cli import main
from rankwise.config import DataConfig
from rankwise.core import files
from rankwise.data.corpus import open_corpus
from rankwise.data.tokenizer import load_tokenizer
from rankwise.errors import JobFailed, UserError
from rankwise.tokenize.engine import Engine
from tests.data.folders import IN_SMALL_PARTS, manifest, shards, stored, use_small_parts
from tests.tiny import snapshot, write_corpus


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    use_small_parts(monkeypatch)


@pytest.fixture
def corpus(tmp_path):
    """A file that is cut into parts, and one that can only be read from its start."""
    (tmp_path / "in").mkdir()
    write_corpus(tmp_path / "in/a.jsonl", 120)
    (tmp_path / "in/b.gz").write_bytes(gzip.compress(write_corpus(tmp_path / "b", 60, seed=1).read_bytes()))
    return tmp_path / "in"


@pytest.fixture
def encoded(monkeypatch):
    """The texts that reach the tokenizer."""
    seen, encode = [], Engine.encode
    monkeypatch.setattr(Engine, "encode", lambda self, texts, at: seen.extend(texts) or encode(self, texts, at))
    return seen


def tokenize(corpus, name="out", **options):
    api.tokenize(corpus, out=corpus.parent / name, **{"tokenizer": "bytes", "val_fraction": 0.1} | options)
    return corpus.parent / name


def interrupt(corpus, name, renames):
    """Stops just before a rename, which is how each step of a job takes effect. False if it had fewer."""
    left, replace = iter(range(renames)), Path.replace

    def failing(self, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return replace(self, target)

    with pytest.MonkeyPatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(Path, "replace", failing)
        tokenize(corpus, name)
        return False
    return True


def test_the_stream_is_the_same_for_any_workers_and_parts(corpus, monkeypatch):
    one, five = tokenize(corpus, "one", workers=1), tokenize(corpus, "five", workers=5)
    assert (shards(one), manifest(one)) == (shards(five), manifest(five))
    monkeypatch.undo()
    whole = tokenize(corpus, "whole")
    assert len(manifest(whole)["train"]) == 1 < len(manifest(one)["train"])
    assert (stored(whole), stored(whole, "val")) == (stored(one), stored(one, "val"))


def test_stopped_at_any_step_it_goes_on_from_the_last_whole_shard(corpus, encoded, monkeypatch):
    monkeypatch.setattr(files, "sync", lambda path: None)
    whole, step, redone = tokenize(corpus, "whole"), 0, []
    while interrupt(corpus, f"out-{step}", step):
        with pytest.raises(UserError, match=r"half written|matches no file|holds no manifest"):
            open_corpus(DataConfig(path=str(corpus.parent / f"out-{step}")))
        encoded.clear()
        out = tokenize(corpus, f"out-{step}")
        assert (shards(out), manifest(out)) == (shards(whole), manifest(whole))
        assert sorted(os.listdir(out)) == sorted(os.listdir(whole))  # noqa: PTH208
        redone.append(len(encoded))
        step += 1
    assert redone == sorted(redone, reverse=True)
    assert (redone[0], redone[-1], len(set(redone))) == (180, 0, len(manifest(whole)["train"]) + 1)


@pytest.mark.slow
def test_killed_again_and_again_it_ends_with_the_same_shards(tmp_path, start):
    source, out = write_corpus(tmp_path / "in.jsonl", 1500), tmp_path / "out"
    words = ["tokenize", source, "--tokenizer", "bytes", "--val-fraction", 0.1, "--out", out]
    first = out / "tokenize.unfinished/part-00000/train-0.tokens"
    for part in (1, 4):
        start(*words, program=IN_SMALL_PARTS).until((out / f"tokenize.unfinished/part-{part:05}").exists).kill()
    written = first.stat().st_mtime_ns
    with pytest.raises(UserError, match="half written"):
        api.inspect(out)
    assert "Resuming after" in start(*words, "--workers", 3, program=IN_SMALL_PARTS).finish().err
    assert (out / "train-00000.npy").stat().st_mtime_ns == written
    assert shards(out) == shards(tokenize(source, "whole"))


@pytest.mark.parametrize("finished", [False, True])
def test_changed_input_or_settings_are_refused_and_a_copy_is_not(corpus, finished, tmp_path):
    assert interrupt(corpus, "out", 999 if finished else 8) != finished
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
    assert shards(tokenize(shutil.copytree(corpus, tmp_path / "copy"))) == shards(tokenize(corpus, "whole"))


@pytest.mark.parametrize("way_out", ["skip", "mend", "mend more"])
def test_a_broken_record_stops_the_job_with_its_work_kept(corpus, encoded, way_out, caplog):
    lines = (corpus / "a.jsonl").read_bytes().splitlines(keepends=True)
    (corpus / "a.jsonl").write_bytes(b"".join([*lines[:110], b'{"text": null}\n', *lines[110:]]))
    with pytest.raises(UserError, match=r"a.jsonl, line 111: 'text' is null.*--skip-bad.*are kept"):
        tokenize(corpus)
    if way_out != "skip":
        (corpus / "a.jsonl").write_bytes(b"".join(lines[way_out == "mend more" :]))
    encoded.clear()
    out = tokenize(corpus, skip_bad=way_out == "skip")
    assert len(encoded) == 179 if way_out == "mend more" else len(encoded) < 130
    assert manifest(out)["skipped_records"] == caplog.text.count("Skipped: ") == (way_out == "skip")
    assert shards(out) == shards(tokenize(corpus, "whole", skip_bad=True))


def test_a_shard_lost_from_unfinished_work_is_made_again(corpus):
    interrupt(corpus, "out", 8)
    os.truncate(corpus.parent / "out/tokenize.unfinished/part-00000/train-0.tokens", 10)
    assert shards(tokenize(corpus)) == shards(tokenize(corpus, "whole"))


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
    assert ("--array" in merge, "--gpus" in array + merge, "--gres" in array + merge) == (False, False, False)
    assert snapshot(corpus.parent) == before
    assert not (corpus.parent / "out").exists()


@pytest.mark.slow
@pytest.mark.slurm
def test_an_array_gives_the_same_shards_through_a_lost_task_and_a_broken_record(corpus, site, slurm, capsys):
    with (corpus / "a.jsonl").open("a") as file:
        file.write('{"text": "torn')
    out = corpus.parent / "a b 'c' $d %a é"
    sent = api.submit_tokenizing(corpus, tokenizer="bytes", out=out, val_fraction=0.1, queueing=api.Queueing(site))
    slurm.run("scancel", f"{int(sent.job_id) - 1}_0")
    with pytest.raises(UserError, match=f"scancel .*{sent.job_id}"):
        tokenize(corpus, out.name)
    with pytest.raises(JobFailed, match=r"not finished.*a.jsonl, line 121 is not a whole JSON object"):
        api.wait_for_tokens(out)
    assert ([status.state for status in api.status(out)], api.stop(out)) == (["failed"], False)
    assert "line 121 is not a whole JSON object" in api.doctor(out).summary

    words = ["tokenize", corpus, "--tokenizer", "bytes", "--out", out, "--val-fraction", 0.1, "--skip-bad"]
    assert main([*map(str, words), "--site", str(site), "--wait"]) == 0
    assert "1 broken skipped" in capsys.readouterr().out
    whole = tokenize(corpus, "whole", skip_bad=True)
    assert (shards(out), manifest(out)) == (shards(whole), manifest(whole))
    assert not (out / "tokenize.unfinished").exists()


def test_a_file_that_no_flag_can_skip_may_be_removed_with_the_work_kept(corpus, encoded):
    (corpus / "c.csv").write_text("text,text\na,b\n")
    with pytest.raises(UserError, match="more than one column"):
        tokenize(corpus, skip_bad=True)
    (corpus / "c.csv").unlink()
    encoded.clear()
    out = tokenize(corpus)
    assert len(encoded) < 100
    assert shards(out) == shards(tokenize(corpus, "whole"))
