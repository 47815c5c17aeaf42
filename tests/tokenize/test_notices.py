"""What the command says about text that is lost, and about files whose format is in doubt."""

import json

import pyarrow
import pytest

from rankwise import api
from rankwise.cli import main
from rankwise.data.readers import arrow
from rankwise.data.rendering.template import PLAIN_TEMPLATE, read_chat_template
from rankwise.data.tokenizer import character_tokenizer
from rankwise.errors import JobFailed, UserError
from rankwise.tokenize.doubts import warn_before_queue
from rankwise.tokenize.pipeline import TokenizeRequest, make_plan
from tests.data.folders import columnar_file, manifest, texts_in, use_small_parts
from tests.tiny import write_jsonl

CHAT = {"messages": [{"role": "user", "content": "a 河"}, {"role": "assistant", "content": "b 河水"}]}


@pytest.fixture
def ascii_only(tmp_path):
    tokenizer = character_tokenizer({chr(number): number for number in range(128)})
    tokenizer.backend.add_special_tokens(["</s>"])
    tokenizer.save(tmp_path / "ascii")
    return tmp_path / "ascii"


def test_dropped_characters_are_added_up_over_all_parts(ascii_only, tmp_path, monkeypatch, capsys):
    use_small_parts(monkeypatch)
    source = write_jsonl(tmp_path / "in.jsonl", [f"{number} 河水 " + "a" * 200 for number in range(300)])
    assert main(["tokenize", str(source), "--tokenizer", str(ascii_only), "--out", str(tmp_path / "out")]) == 0
    assert len(manifest(tmp_path / "out")["train"]) > 3
    assert main(["inspect", str(tmp_path / "out")]) == 0
    assert capsys.readouterr().out.count("600 characters dropped") == 2


def test_chats_lose_no_text_unseen(ascii_only, tmp_path, caplog):
    (tmp_path / "in.jsonl").write_text(json.dumps(CHAT))
    made = api.tokenize(tmp_path / "in.jsonl", tokenizer=ascii_only, out=tmp_path / "out", chat_template="plain")
    assert made.dropped_characters == 3
    assert "such as '河', '水'" in caplog.text


def test_lost_text_is_shown_before_the_queue(tmp_path, caplog):
    tokenizer = character_tokenizer({"a": 0})
    source = write_jsonl(tmp_path / "in.jsonl", ["a", "ab"])
    request = TokenizeRequest([str(source)], tokenizer.name, tmp_path / "out", 0, "text", 0, None, False)
    warn_before_queue(make_plan(request, tokenizer), tokenizer)
    assert "drops the characters that it has no token for, such as 'b'" in caplog.text


def test_the_format_is_said_and_can_be_given(tmp_path, caplog):
    caplog.set_level("INFO", "rankwise")
    source = write_jsonl(tmp_path / "in.txt", ["a", "b"])
    options = {"tokenizer": "bytes", "val_fraction": 0}
    api.tokenize(source, out=tmp_path / "guessed", **options)
    assert texts_in(tmp_path / "guessed") == ["a", "b"]
    assert "add --format text" in caplog.text
    with pytest.raises(UserError, match="made with --format auto, not text"):
        api.tokenize(source, out=tmp_path / "guessed", input_format="text", **options)
    api.tokenize(source, out=tmp_path / "given", input_format="text", **options)
    assert texts_in(tmp_path / "given") == [source.read_text()]

    source.write_text('{"text": "a"}\nis a record.')
    api.tokenize(source, out=tmp_path / "prose", **options)
    assert "only begin like JSON" in caplog.text


def test_one_message_of_a_chat_is_not_offered_and_gets_a_warning(tmp_path, caplog):
    (tmp_path / "in.jsonl").write_text(json.dumps({"turns": CHAT["messages"]}))
    options = {"tokenizer": "bytes", "out": tmp_path / "out", "val_fraction": 0}
    with pytest.raises(UserError, match=r"only \['turns'\]"):
        api.tokenize(tmp_path / "in.jsonl", **options)
    api.tokenize(tmp_path / "in.jsonl", text_field="turns.0.content", **options)
    assert "takes only one message of each chat" in caplog.text


@pytest.mark.parametrize(
    ("source", "end"),
    [
        (PLAIN_TEMPLATE + "\n", None),
        (PLAIN_TEMPLATE + "\r\n\r\n", None),
        ("\n\n{%- if true %}a{% endif -%}\n\n\n\n", None),
        (PLAIN_TEMPLATE + "\n\n\n", "ends"),
        (PLAIN_TEMPLATE + " \n", "ends"),
        ("{{ eos_token }}\r\n\r\n", "ends"),
        ("\n" + PLAIN_TEMPLATE, "begins"),
    ],
    ids=range(7),
)
def test_blank_lines_around_a_template_get_a_warning_if_they_become_tokens(tmp_path, caplog, source, end):
    (tmp_path / "a.jinja").write_bytes(source.encode())
    read_chat_template(str(tmp_path / "a.jinja"))
    assert [message.split()[2] for message in caplog.messages] == ([end] if end else [])


def test_a_lack_of_memory_fails_the_job_and_is_never_skipped(tmp_path, monkeypatch):
    def fail(batch):
        raise pyarrow.ArrowMemoryError("malloc of size 64 failed")

    monkeypatch.setattr(arrow, "_to_records", fail)
    (tmp_path / "in.parquet").write_bytes(columnar_file({"text": ["a"]}))
    with pytest.raises(JobFailed, match="ran out of memory"):
        api.tokenize(tmp_path / "in.parquet", tokenizer="bytes", out=tmp_path / "out", skip_bad=True)
