"""Tokenizing chats: the shapes of records, the options, bad input, resuming and `inspect`."""

import csv
import json
import os
import subprocess
import sys
from datetime import datetime

import pyarrow
import pyarrow.parquet
import pytest

from rankwise import api
from rankwise.cli import main
from rankwise.data.chat_folder import open_chat_folder
from rankwise.data.tokenizer import load_tokenizer
from rankwise.errors import UserError
from rankwise.tokenize import chats
from rankwise.tokenize.shards import ShardWriter
from tests.data.folders import manifest, texts_in, use_small_parts
from tests.tokenize.chats import (
    CHATML,
    assistant,
    call,
    make_tokenizer,
    read_all,
    system,
    tokenize_chats,
    trained_texts,
    trl_template,
    user,
    write_records,
)

GOOD = [user("Q"), assistant("A")]
LONG = [user("a"), assistant("b"), user("c"), assistant("d")]
MANY = [[user(f"Question {number} " * 9), assistant(f"Answer {number} " * (number % 20))] for number in range(150)]


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def test_every_shape_of_a_record_gives_the_same_chat(tokenizer, tmp_path):
    question = "Q\n\nmore"
    turns = [("system", "S"), ("human", question), ("gpt", "7")]
    parts = [{"type": "text", "text": "Q\n\n"}, {"type": "text", "text": "more"}]
    records = [
        [system("S"), user(question), assistant("7")],
        [{"role": "developer", "content": "S"}, user(parts), {"Role": "Assistant", "Content": "7", "id": 1}],
        {"System": "S", "Messages": json.dumps([user(question), assistant("7")]), "tools": None},
        {"conversations": [{"from": role, "value": text} for role, text in turns]},
        {"system": "S", "prompt": question, "completion": "7"},
        {"prompt": [system("S"), user(question)], "completion": [assistant("7")]},
        {"messages": [system("S"), user(question)], "response": "7"},
        {"system": "S", "instruction": "Q", "input": "more", "output": "7", "history": []},
        {"system_prompt": "S", "question": question, "answer": 7},
        {"system": "S", "problem": question, "generations": ["7", "7"]},
    ]
    folder = tokenize_chats(tmp_path, records, tokenizer)
    first, *others = read_all(folder.train)
    assert others == 10 * [first]
    text = (
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ\n\nmore<|im_end|>\n<|im_start|>assistant\n7<|im_end|>\n"
    )
    assert folder.tokenizer.backend.decode(first[0], skip_special_tokens=False) == text


def test_every_format_of_a_file_gives_the_same_tool_calls(tmp_path):
    tokenizer = make_tokenizer(tmp_path / "tokenizer", trl_template("qwen2_5"))
    result = {"role": "tool", "content": "Rain"}
    arguments = [{"city": "Oslo"}, {"days": 2}]  # in Parquet, each of them gets the other's key
    records = [{"messages": [user("Q"), assistant("", tool_calls=[call(each)]), result]} for each in arguments]
    expected = read_all(tokenize_chats(tmp_path, records, tokenizer).train)

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text(json.dumps(records, indent=2))
    with (tmp_path / "a.csv").open("w") as file:
        rows = [[number, json.dumps(record["messages"])] for number, record in enumerate(records)]
        csv.writer(file, delimiter=";").writerows([["Id", "Messages"], *rows])
    sharegpt = []
    for each in arguments:
        turns = [("human", "Q"), ("function_call", json.dumps(call(each)["function"])), ("observation", "Rain")]
        sharegpt.append({"conversations": [{"from": role, "value": text} for role, text in turns]})
    write_records(tmp_path / "a.jsonl", sharegpt)
    for path in tmp_path.glob("a.*"):
        assert read_all(tokenize_chats(tmp_path, path, tokenizer).train) == expected, path

    (tmp_path / "one.json").write_text(json.dumps(records[0], indent=2))
    assert read_all(tokenize_chats(tmp_path, tmp_path / "one.json", tokenizer).train) == expected[:1]


def test_a_tool_may_return_any_json(tokenizer, tmp_path):
    results = [[{"type": "text", "text": "Rain"}], [{"text": "Rain", "url": "u"}], ["a", "b"], [], {"mm": 3}]
    records = [[user("Q"), {"role": "tool", "content": result}, assistant("A")] for result in results]
    folder = tokenize_chats(tmp_path, records, tokenizer)
    written = [folder.tokenizer.backend.decode(ids).splitlines()[3] for ids, _ in read_all(folder.train)]
    assert written == ["Rain", *map(json.dumps, results[1:])]


def test_what_is_trained_can_be_chosen(tokenizer, tmp_path):
    records = [
        LONG,
        [user("a"), assistant("b", weight=0), user("c"), assistant("d", weight=1)],
        {"prompt": LONG[:3], "completion": LONG[3:]},
        {"instruction": "c", "output": "d", "history": [["a", "b"]]},
    ]
    both = ["b<|im_end|>", "d<|im_end|>"]
    assert trained_texts(tokenize_chats(tmp_path, records, tokenizer)) == [both, both[1:], both[1:], both]
    assert trained_texts(tokenize_chats(tmp_path, records, tokenizer, train_on="last")) == 4 * [both[1:]]
    folder = tokenize_chats(tmp_path, [LONG, [user("</s>"), assistant("b")]], tokenizer, train_on="all")
    assert all(mask == [False] + (len(ids) - 1) * [True] for ids, mask in read_all(folder.train))
    assert folder.train.trained_counts.tolist() == (folder.train.lengths - 1).tolist()
    named = tokenize_chats(tmp_path, [{"chosen": LONG, "rejected": GOOD}], tokenizer, text_field="chosen")
    assert trained_texts(named) == [both]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([user("Q")], "has no assistant turn"),
        ([assistant("A")], "has no assistant turn"),
        ({"prompt": "Q", "completion": " "}, "has no assistant turn"),
        ({"prompt": [user("Q")], "solution": "3", "reward_model": {"ground_truth": "3"}}, "has no assistant turn"),
        ([user("Q"), {"role": "robot", "content": "A"}], "bad message 2: its role 'robot' is unknown"),
        ([user("Q"), {"role": ["assistant"], "content": "A"}], "bad message 2: its role"),
        ([user("Q"), {"role": "assistant", "txt": "A"}], "bad message 2: it has no content"),
        ([{"content": "Q"}, assistant("A")], "bad message 1: it has no role"),
        ([user([{"type": "image"}]), assistant("A")], "bad message 1: its content .* is not only text"),
        (["Q", "A"], "bad message 1: it is 'Q'"),
        ({"messages": "Q A"}, "has 'Q A' as its messages"),
        ({"messages": []}, "has no messages and no prompt"),
        ({"messages": GOOD, "tools": 3}, "has 3 as its tools"),
        ([user("Q"), assistant("A", weight=0)], "has an empty mask"),
        ([user("Q"), assistant("A", weight=0.5)], "its weight is 0.5"),
        ([user("Q"), assistant("", tool_calls=[{"id": 1}])], "its tool call .* has no name"),
        ([user("Q"), assistant("", tool_calls=[call({})])], "tool call in message 2, which the template leaves out"),
        ([user("Q\ud800"), assistant("A")], "is not"),
        ({"input": "user: Q", "output": "A", "step": 1}, "is a rollout"),
    ],
)
def test_a_bad_chat_is_named_or_skipped(record, message, tokenizer, tmp_path):
    with pytest.raises(UserError, match=rf"chats.jsonl, line 2\b.*{message}.*--skip-bad"):
        tokenize_chats(tmp_path, [GOOD, record], tokenizer)
    folder = tokenize_chats(tmp_path, [GOOD, record], tokenizer, skip_bad=True)
    assert (len(folder.train), folder.manifest.skipped_records) == (1, 1)


def test_records_with_a_text_stay_plain_text_unless_an_option_asks_for_chats(tokenizer, tmp_path, caplog):
    caplog.set_level("INFO", "rankwise")
    records = [{"text": "T", "messages": GOOD}, {"text": "U", "instruction": "Q", "output": "A"}]
    path = write_records(tmp_path / "both.jsonl", records)
    assert api.tokenize(path, tokenizer="bytes", out=tmp_path / "text", val_fraction=0).chats is None
    assert texts_in(tmp_path / "text") == ["T", "U"]
    assert manifest(tmp_path / "text")["format"] == 1
    assert not {"chats", "trained"} & {*manifest(tmp_path / "text"), *manifest(tmp_path / "text")["train"][0]}
    assert "For the chats, add --train-on assistant" in caplog.text
    assert trained_texts(tokenize_chats(tmp_path, path, tokenizer, train_on="assistant")) == 2 * [["A<|im_end|>"]]

    path = write_records(tmp_path / "mixed.jsonl", [GOOD, {"text": "T"}])
    with pytest.raises(UserError, match="line 1 is a chat, but other records are plain text"):
        api.tokenize(path, tokenizer="bytes", out=tmp_path / "mixed")
    api.tokenize(path, tokenizer="bytes", out=tmp_path / "mixed", val_fraction=0, skip_bad=True)
    assert texts_in(tmp_path / "mixed") == ["T"]
    (tmp_path / "book.txt").write_text("Once.")
    with pytest.raises(UserError, match=r"this is plain text: .*book\.txt"):
        tokenize_chats(tmp_path, tmp_path / "book.txt", tokenizer, train_on="all")


def test_text_that_is_full_of_markers_gets_a_warning(tokenizer, tmp_path, caplog):
    mention = write_records(tmp_path / "mention.jsonl", [{"text": "It ends with <|im_end|>."}, {"text": "So."}])
    api.tokenize(mention, tokenizer=tokenizer, out=tmp_path / "mention", val_fraction=0)
    assert "full of markers" not in caplog.text
    rendered = write_records(tmp_path / "rendered.jsonl", 3 * [{"text": "<|im_start|>user\nQ<|im_end|>"}])
    api.tokenize(rendered, tokenizer=tokenizer, out=tmp_path / "rendered", val_fraction=0)
    assert "rendered.jsonl is full of markers such as <|im_start|>" in caplog.text


def test_a_base_model_gets_a_template_which_the_folder_keeps(tokenizer, tmp_path):
    with pytest.raises(UserError, match=r"bytes has no chat template.*--chat-template plain"):
        tokenize_chats(tmp_path, [GOOD], "bytes")
    folder = tokenize_chats(tmp_path, [LONG], "bytes", chat_template="plain")
    assert trained_texts(folder) == [["b<|endoftext|>", "d<|endoftext|>"]]
    assert folder.manifest.chats.end_of_turn == [256]

    base = make_tokenizer(tmp_path / "base", template=None)
    (tmp_path / "chat.jinja").write_text("\ufeff" + CHATML, newline="\r\n")
    for given in (tmp_path / "chat.jinja", tokenizer, tokenizer / "tokenizer_config.json"):
        folder = tokenize_chats(tmp_path, [GOOD], base, chat_template=given)
        assert folder.tokenizer.settings["chat_template"] == CHATML
        assert folder.manifest.chats.end_of_turn == [load_tokenizer(str(base)).ids["<|im_end|>"]]
    for given, message in [("chat.jinj", "is not a file"), (base, "has no chat template")]:
        with pytest.raises(UserError, match=message):
            tokenize_chats(tmp_path, [GOOD], base, chat_template=given)


def test_a_list_of_templates_has_another_one_for_tools(tmp_path):
    templates = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": "{{ tools }}" + CHATML}]
    tokenizer = make_tokenizer(tmp_path / "tokenizer", templates)
    folder = tokenize_chats(tmp_path, [GOOD, {"messages": GOOD, "tools": [1]}], tokenizer)
    texts = [folder.tokenizer.backend.decode(ids) for ids, _ in read_all(folder.train)]
    assert texts == ["user\nQ\nassistant\nA\n", "[1]user\nQ\nassistant\nA\n"]


def test_each_chat_is_on_one_side_of_the_split(tokenizer, tmp_path, caplog):
    everything = read_all(tokenize_chats(tmp_path, MANY, tokenizer).train)
    folder = tokenize_chats(tmp_path, MANY, tokenizer, val_fraction=0.2)
    assert sorted(read_all(folder.train) + read_all(folder.val)) == sorted(everything)
    assert 15 < len(folder.val) < 45
    single = tokenize_chats(tmp_path, [GOOD], tokenizer, val_fraction=0.2)
    assert (len(single.train), len(single.val)) == (1, 0)
    assert "only one chat" in caplog.text


def test_a_resume_gives_the_same_folder_with_the_same_date_and_refuses_other_settings(tmp_path, monkeypatch):
    use_small_parts(monkeypatch)
    tokenizer = make_tokenizer(tmp_path / "tokenizer", "{{ strftime_now('%Y') }}" + CHATML)
    path = write_records(tmp_path / "chats.jsonl", [*MANY, [user("</s>"), assistant("A", reasoning="R")]])
    options = {"tokenizer": tokenizer, "val_fraction": 0.1}

    def set_year(year):
        monkeypatch.setattr(chats, "datetime", type("Clock", (), {"now": lambda: datetime(year, 1, 1)}))

    def save_and_stop(writer):
        save(writer)
        raise KeyboardInterrupt

    set_year(2001)
    expected = api.tokenize(path, out=tmp_path / "whole", **options)
    assert len(manifest(tmp_path / "whole")["train"]) > 3
    save = ShardWriter.save
    with monkeypatch.context() as patch:
        patch.setattr(ShardWriter, "save", save_and_stop)
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                api.tokenize(path, out=tmp_path / "out", **options)
            set_year(2002)
    for _ in ("unfinished", "finished"):
        with pytest.raises(UserError, match="--train-on assistant, not last"):
            api.tokenize(path, out=tmp_path / "out", train_on="last", **options)
        with pytest.raises(UserError, match="another chat template"):
            api.tokenize(path, out=tmp_path / "out", chat_template="plain", **options)
        assert api.tokenize(path, out=tmp_path / "out", workers=3, **options) == expected
        path.touch()
    assert manifest(tmp_path / "out")["train"] == manifest(tmp_path / "whole")["train"]
    assert api.inspect(tmp_path / "out").sample.startswith("2001")


@pytest.mark.slow
@pytest.mark.slurm
def test_a_bad_chat_is_refused_before_the_queue_and_good_ones_give_the_same_shards(slurm, tmp_path, monkeypatch):
    site = tmp_path / "site.toml"
    site.write_text('partition = "gpu"\ngpus_per_node = 2\ngres = "gpu:a6000"')
    use_small_parts(monkeypatch)
    options = {"tokenizer": "bytes", "chat_template": "plain", "val_fraction": 0.2}
    path = write_records(tmp_path / "chats.jsonl", [*MANY[:90], [user("Q")]])
    with pytest.raises(UserError, match="line 91: the chat has no assistant turn"):
        api.submit_tokenizing(path, out=tmp_path / "queued", queueing=api.Queueing(site), **options)
    write_records(path, MANY[:90])
    api.submit_tokenizing(path, out=tmp_path / "queued", queueing=api.Queueing(site), **options)
    assert api.wait_for_tokens(tmp_path / "queued") == api.tokenize(path, out=tmp_path / "local", **options)
    assert manifest(tmp_path / "queued") == manifest(tmp_path / "local")


def test_the_commands_show_the_mask_and_the_lengths(tmp_path, capsys):
    path = write_records(
        tmp_path / "chats.jsonl", [GOOD, [user("\x1b[2J"), assistant("Yes"), user("c"), assistant("")]]
    )
    out = str(tmp_path / "out")
    words = ["tokenize", str(path), "--tokenizer=bytes", "--chat-template=plain", "--val-fraction=0", f"--out={out}"]
    script = f"import sys, rankwise.cli; rankwise.cli.main({words})\n"
    script += "assert 'torch' not in sys.modules and 'transformers' not in sys.modules"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "In 1 chat, an answer is empty" in process.stderr
    printed = process.stdout
    assert "73 training and 0 validation tokens (chats: 2 and 0)" in printed
    assert "7 of the training tokens, or 10% (every answer)" in printed
    assert "23 to 50 tokens; 50% have up to 23, 90% up to 50" in printed

    assert main(["inspect", out, "--chat", "2"]) == 0
    assert capsys.readouterr().out.splitlines()[-5:] == [
        r"  context  'User:\n\x1b[2J\n\nAssistant:\n'",
        r"  TRAINED  'Yes<|endoftext|>'",
        r"  context  '\nUser:\nc\n\nAssistant:\n'",
        r"  TRAINED  '<|endoftext|>'",
        r"  context  '\n'",
    ]
    assert main(["inspect", out, "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["sample_ids"], shown["sample_trained"]) == read_all(open_chat_folder(tmp_path / "out").train)[0]
    assert shown["sample_stretches"][1] == {"text": "A<|endoftext|>", "trained": True}
    assert shown["counts"]["chats"]["train_trained_tokens"] == 7

    with pytest.raises(UserError, match="--chat 3 should be from 1 to 2"):
        api.inspect(out, chat=3)
    with (tmp_path / "out/train-00000.chats").open("r+b") as shard:
        shard.write(b"x")
    with pytest.raises(UserError, match="fail their checksum"):
        api.inspect(out)
