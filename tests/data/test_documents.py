"""Every reader gives back exactly the texts that were saved, however they were saved."""

import bz2
import csv
import gzip
import io
import json
import lzma
from itertools import pairwise

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.data.documents import Documents, TextPiece
from rankwise.data.readers import delimited, json_array, json_lines
from rankwise.data.readers import text as plain
from rankwise.data.readers.base import Broken
from rankwise.data.readers.input_file import MAX_RECORD, identify
from rankwise.errors import UserError

PACKERS = {
    "": bytes,
    ".gz": lambda content: gzip.compress(content[:9], mtime=0) + gzip.compress(content[9:], mtime=0),
    ".zst": lambda content: zstandard.compress(content[:9]) + zstandard.compress(content[9:]),
    ".xz": lambda content: lzma.compress(content, preset=0),
    ".bz2": bz2.compress,
}
TEXTS = st.lists(st.text() | st.text('ab ,;\t"\\\r\n{[é'), min_size=1, max_size=8)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
PACKINGS = st.sampled_from(list(PACKERS))
FIELDS = st.sampled_from(["text", "Text", "TEXT "])


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")

    def save(name, content, packing=""):
        (folder / (name + packing)).write_bytes(PACKERS[packing](content))
        return folder / (name + packing)

    return save


def read(path, field="text"):
    return list(Documents([path], field))


def outcomes(*inputs):
    return [str(each) if isinstance(each, Broken) else each[0] for each in Documents(inputs, "text").hashed()]


def in_pieces(path, cuts):
    size = path.stat().st_size
    bounds = sorted({0, size, *(cut % size for cut in cuts)})
    return outcomes(*(TextPiece(identify(path), span) for span in pairwise(bounds)))


def columnar(table, kind, rows=3):
    sink = io.BytesIO()
    if kind == "parquet":
        pyarrow.parquet.write_table(table, sink, row_group_size=rows)
    elif kind == "feather":
        pyarrow.feather.write_feather(table, sink, chunksize=rows)
    else:
        with pyarrow.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table, rows)
    return sink.getvalue()


@given(
    TEXTS,
    ENCODINGS,
    PACKINGS,
    FIELDS,
    st.sampled_from(["\n", "\r\n", "\n \n", "\r"]),
    st.booleans(),
    st.sampled_from(["a.jsonl", "a.json", "a.txt"]),
)
def test_json_lines_come_back_exactly(save, texts, encoding, packing, field, between, escaped, name):
    lines = [json.dumps({"score": float("nan"), field: text}, ensure_ascii=escaped) for text in texts]
    assert read(save(name, between.join(lines).encode(encoding), packing)) == texts


@given(TEXTS, st.lists(st.integers(0, 400)), st.sampled_from(["\n", "\r\n\r\n"]), st.integers(1, 8))
def test_json_lines_cut_at_any_bytes_give_each_record_and_line_number_once(save, texts, cuts, between, torn):
    lines = [json.dumps({"text": text}, ensure_ascii=False) for text in texts]
    lines.insert(torn, '{"text": "to')
    path = save("a.jsonl", between.join(lines).encode("utf-8-sig"))
    assert in_pieces(path, cuts) == outcomes(path)
    assert len(outcomes(path)) == len(lines)


@given(
    TEXTS,
    ENCODINGS,
    PACKINGS,
    st.sampled_from(["array", "strings", "wrapped", "objects"]),
    st.sampled_from([None, 0, 2]),
    st.integers(1, 40),
)
def test_json_comes_back_exactly_through_a_window_of_any_size(save, texts, encoding, packing, shape, indent, window):
    records = [{"n": -1.5e10, "text": text, "ok": True} for text in texts]
    values = {"array": [records], "strings": [texts], "wrapped": [{"n": 12.5e7, "data": records}], "objects": records}
    content = "\n".join(json.dumps(value, indent=indent, ensure_ascii=window % 2) for value in values[shape])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_array, "BLOCK", window)
        assert read(save("a.json", content.encode(encoding), packing)) == texts


@settings(max_examples=200)
@given(
    TEXTS,
    ENCODINGS,
    PACKINGS,
    FIELDS,
    st.sampled_from([(".csv", ","), (".csv", ";"), (".csv", "\t"), (".tsv", "\t")]),
    st.sampled_from(["", "My corpus\r\n", "Exported 3 May, 2024\r\n\r\n", "# a, b, c\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(0, 2),
)
def test_tables_come_back_exactly(save, texts, encoding, packing, field, kind, title, quoting, column):
    texts, content = [text.replace("\0", "") for text in texts], io.StringIO()
    rows = [["id", "kind"], *([number, "text"] for number in range(len(texts)))]
    for row, text in zip(rows, [field, *texts], strict=True):
        row.insert(column, text)
    csv.writer(content, delimiter=kind[1], quoting=quoting).writerows(rows)
    assert read(save("a" + kind[0], (title + content.getvalue()).encode(encoding), packing)) == texts


@given(TEXTS, FIELDS, st.sampled_from(["parquet", "feather", "stream"]), st.sampled_from(["string", "large_binary"]))
def test_parquet_and_arrow_come_back_exactly(save, texts, field, kind, column):
    nested = [{"body": text} for text in texts]
    table = pyarrow.table({"meta": nested, field: pyarrow.array(texts).cast(column)})
    path = save("no-suffix", columnar(table, kind))
    assert read(path) == read(path, "meta.body") == texts


@given(TEXTS, st.lists(st.integers(0, 3000)), st.integers(1, 4))
def test_parquet_cut_at_any_bytes_gives_each_row_and_its_number_once(save, texts, cuts, rows):
    path = save("a.parquet", columnar(pyarrow.table({"text": [*texts, None]}), "parquet", rows))
    *found, null = in_pieces(path, cuts)
    assert found == texts
    assert f"row {len(texts) + 1}: 'text' is null" in null


@given(st.text(" \t\r\nab\u2028é😀", max_size=300), ENCODINGS, PACKINGS)
def test_plain_text_is_cut_without_losing_a_character(save, text, encoding, packing):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain, "WHOLE_FILE_CHARS", 20)
        patch.setattr(plain, "PIECE_CHARS", 8)
        found = read(save("book.txt", text.encode(encoding), packing))
    assert "".join(found) == text
    assert len(found) <= 1 if len(text) <= 20 else max(map(len, found)) <= 8


SOUND = [f"document {number}" for number in range(40)]
SAMPLES = {
    "a.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in SOUND).encode(),
    "a.json": json.dumps(SOUND).encode(),
    "a.csv": ("id,text\n" + "".join(f'1,"{text}"\n' for text in SOUND)).encode(),
    "a.txt": " ".join(SOUND).encode(),
}


@given(st.sampled_from(list(SAMPLES)), st.sampled_from(list(PACKERS)[1:]), st.integers(1, 40))
def test_a_truncated_archive_is_never_taken_for_a_whole_one(save, name, packing, missing):
    *found, last = outcomes(save(name + packing, PACKERS[packing](SAMPLES[name])[:-missing]))
    assert found == SOUND[: len(found)]
    assert f"{name}{packing}, line " in last
    assert "cut short" in last


@settings(max_examples=150)
@given(st.sampled_from([*SAMPLES, "parquet", "feather", "stream"]), st.integers(0, 2000), st.binary(max_size=4))
def test_any_damage_gives_documents_or_a_message(save, name, at, noise):
    content = SAMPLES.get(name) or columnar(pyarrow.table({"text": SOUND}), name, 30)
    at %= len(content)
    try:
        assert all(isinstance(text, str) for text in read(save(name, content[:at] + noise + content[at + 2 :])))
    except UserError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", b"text\nwith, commas\nand, more\n", ["with, commas", "and, more"]),
        ("a.csv", b'text\n"a, b"\nc\n', ["a, b", "c"]),
        ("a.csv", b"Title;;\n;;\nid;text;\n1;a;\n;;\nid;text;\n2;b;\n", ["a", "b"]),
        ("a.csv", b"sep=;\n;text\n0;a,b\n", ["a,b"]),
        ("a.csv", b'id, text\n1, "a, b"\n', ["a, b"]),
        ("a.tsv", b'id\ttext\n1\t"Hi" she said\n2\t"Bye"\n', ['"Hi" she said', '"Bye"']),
        ("a.jsonl", b'[{"text": "an array"}]', ["an array"]),
        ("a.json", b'{"text": "a", "items": ["b"]}\n{"text": "c", "items": []}', ["a", "c"]),
        ("a.jsonl", '{"text": "no mark"}'.encode("utf-16-le"), ["no mark"]),
        ("a.txt", b'["Hello," she said.]', ['["Hello," she said.]']),
        ("a.txt", b'{"a": 1} is how JSON looks', ['{"a": 1} is how JSON looks']),
        ("piped", b"id\tText\n1\ta table\n", ["a table"]),
        ("a.psv", b"id|text\n1|a table\n", ["a table"]),
        ("piped", b",text\n0,a table\n", ["a table"]),
        ("piped", b"Unnamed: 0,size (kB),text\n0,1,a table\n", ["a table"]),
        ("a.txt", b"Sound, text, pictures\n", ["Sound, text, pictures\n"]),
        ("a.txt", b"PAR1 is a gene", ["PAR1 is a gene"]),
    ],
    ids=range(17),
)
def test_look_alikes_are_read_as_what_they_are(save, name, content, texts):
    assert read(save(name, content)) == texts


def test_a_field_is_a_key_or_a_path(save):
    path = save("a.jsonl", b'{"a.b": "key", "a": {"b": "path"}, "Turns": [{"content": "first"}]}')
    assert (read(path, "a.b"), read(path, "turns.0.content")) == (["key"], ["first"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "ok"}\n{"text": "cut of', "line 2 is not a whole JSON object"),
        ("piped", b'{"text": "cut of\n{"text": "ok"}', "line 1 is not a whole JSON object"),
        ("a.jsonl", b'{"text": null}', "line 1: 'text' is null"),
        ("a.jsonl", b'{"meta": {"body": "x"}, "id": 1}', r"only \['meta.body', 'id'\].*--text-field"),
        ("a.jsonl", rb'{"text": "half \ud83d"}', "line 1 is not valid UTF-8"),
        ("a.jsonl", b"[" * 100_000, "line 1 is not a whole JSON object"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.json", b'[{"text": "a"},\n {"text": null}]', "line 2, item 2: 'text' is null"),
        ("a.json", b'[{"text": "a"},\n\n {"text": "cut', "not valid JSON .* line 3"),
        ("a.json", b'[{"text": "a"}', "not valid JSON"),
        ("a.txt", b"fine\ncaf\xe9\n", "line 2 is not valid UTF-8"),
        ("a.txt", bytes(range(8)) * 9, "is binary"),
        ("a.csv", b"id,kind,body\n1,text,hello\n", r"only \['id', 'kind', 'body'\]"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,"cut', "line 4 is not a whole row"),
        ("a.csv", b"id,text\n1,a\n2,b\n3,c, d\n", "line 4 has 3 cells"),
        ("a.csv", b"text,text\na,b\n", "more than one column"),
        ("a.parquet", columnar(pyarrow.table({"body": ["a"]}), "parquet"), r"row 1 has no field .*\['body'\]"),
        ("a.parquet", columnar(pyarrow.table({"text": ["a"]}), "parquet")[:-9], "cannot be read as Parquet"),
        (
            "a.arrow",
            columnar(pyarrow.table({"text": ["a", "bb"]}), "stream").replace(b"abb", b"a\xffb"),
            "row 2 is damaged",
        ),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.xlsx", b"PK\x03\x04", "zip archive"),
    ],
    ids=range(21),
)
def test_bad_input_is_refused_with_its_place(save, name, content, message):
    with pytest.raises(UserError, match=message):
        read(save(name, content))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("a.jsonl", '{"text": "%s"}\n'), ("a.json", '["%s"]'), ("a.csv", "id,text\n1,%s\n"), ("a.parquet", "")],
)
def test_a_document_past_the_limit_is_refused(save, name, shape):
    text = "x" * (MAX_RECORD + 1)
    content = (shape % text).encode() if shape else columnar(pyarrow.table({"text": [text]}), "parquet")
    with pytest.raises(UserError, match="is over 33,554,432 characters"):
        read(save(name, content))


def test_reading_goes_on_after_a_broken_record(save, monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_RECORD", 30)
    monkeypatch.setattr(delimited, "SAMPLE_CHARS", 1)
    found = outcomes(save("a.jsonl", b'{"text": "%s"}\n{"text": "a"}\n[]\n{"text": "b"}' % (b"x" * 99)))
    assert (found[1::2], "line 1 is over 30" in found[0], "line 3" in found[2]) == (["a", "b"], True, True)
    assert outcomes(save("a.csv", b'id,text\n1,a\n2,b\n3,"c"d\n4,e\n'))[3:] == ["e"]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("text", {"Text": "right", "items": ["wrong"]}),
        ("text", {"items": ["wrong"], "text": "right"}),
        ("body", {"body": "right", "examples": []}),
        ("title", {"title": "wrong", "data": [{"title": "right"}]}),
    ],
)
def test_a_record_with_a_list_is_not_taken_for_a_list_of_records(save, field, value, indent):
    assert read(save("a.json", json.dumps(value, indent=indent).encode()), field) == ["right"]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("limit", [MAX_RECORD, 100], ids=["held", "streamed"])
def test_records_may_stand_under_any_key(save, monkeypatch, indent, limit):
    monkeypatch.setattr(json_array, "MAX_RECORD", limit)
    monkeypatch.setattr(json_array, "BLOCK", 16)
    texts = [f"article number {number}" for number in range(20)]

    def saved(items):
        content = {"tags": ["news"], "authors": [{"name": "A"}], "articles": items, "version": 2}
        return save("a.json", json.dumps(content, indent=indent).encode())

    assert read(saved(texts)) == read(saved([{"text": text} for text in texts])) == texts
    bodies = saved([{"body": text} for text in texts])
    assert read(bodies, "body") == texts
    with pytest.raises(Broken, match=rf"line {11 if indent else 1}, item 1 has no field 'text', only \['body'\]"):
        read(bodies)


def test_a_record_without_the_field_is_not_read_for_its_tags(save):
    record = {"body": "a text that is longer than its tags", "tags": ["news"]}
    for content in (json.dumps(record), json.dumps({"tags": ["news"]}, indent=1) * 2):
        with pytest.raises(Broken, match="has no field 'text'"):
            read(save("a.json", content.encode()))


def test_unquoted_tsv_keeps_quotes_that_first_open_a_cell_far_down(save, monkeypatch):
    monkeypatch.setattr(delimited, "SAMPLE_CHARS", 80)
    texts = ['she said "hi"'] * 9 + ['"Bye"', '"Unclosed', 'and 12"']
    assert read(save("a.tsv", "\n".join(f"id\t{text}" for text in ["text", *texts]).encode())) == texts


def test_nanoseconds_beside_a_nested_text_are_no_damage(save):
    turn = pyarrow.struct([("at", pyarrow.timestamp("ns")), ("content", pyarrow.string())])
    turns = pyarrow.array([[{"at": 1, "content": "hi"}]], pyarrow.list_(turn))
    assert read(save("a.parquet", columnar(pyarrow.table({"turns": turns}), "parquet")), "turns.0.content") == ["hi"]


def test_a_second_list_of_records_is_not_left_out_in_silence(save, monkeypatch):
    said = []
    monkeypatch.setattr(json_array.log, "warning", said.append)
    content = json.dumps({"train": [{"text": "a"}], "test": [{"text": "b"}]}, indent=1)
    assert read(save("splits.json", content.encode())) == ["a"]
    assert "not that under 'test'" in said[0]
