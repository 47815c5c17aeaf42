"""Every reader gives back exactly the texts that were saved, however they were saved."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
from itertools import pairwise

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.data import documents
from rankwise.data.documents import Documents, FilePiece
from rankwise.data.readers import delimited, input_file, json_array, json_lines, json_scanner
from rankwise.data.readers import text as text_reader
from rankwise.data.readers.base import BrokenRecord
from rankwise.data.readers.input_file import MAX_RECORD, identify
from rankwise.errors import UserError
from tests.data.folders import columnar_file

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# gzip and zstd get two frames, as in files that were joined with `cat`.
COMPRESSORS = {
    "": bytes,
    ".gz": lambda content: gzip.compress(content[:9], mtime=0) + gzip.compress(content[9:], mtime=0),
    ".zst": lambda content: zstd.compress(content[:9]) + zstd.compress(content[9:]),
    ".xz": lambda content: lzma.compress(content, preset=0),
    ".bz2": bz2.compress,
}
TEXTS = st.lists(st.text() | st.text('ab ,;\t"\\\r\n{[é'), min_size=1, max_size=8)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
COMPRESSIONS = st.sampled_from(list(COMPRESSORS))
FIELDS = st.sampled_from(["text", "Text", "TEXT "])


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")

    def save(name, content, compression=""):
        (folder / (name + compression)).write_bytes(COMPRESSORS[compression](content))
        return folder / (name + compression)

    return save


def read(path, field="text"):
    return list(Documents([path], field))


def outcomes(*inputs):
    """Return each record's text, or its message if it is broken."""
    found = []
    for document in Documents(inputs, "text").hashed():
        if isinstance(document, BrokenRecord):
            found.append(str(document))
        else:
            found.append(document[0])
    return found


def outcomes_in_pieces(path, cuts):
    size = path.stat().st_size
    bounds = sorted({0, size, *(cut % size for cut in cuts)})
    return outcomes(*(FilePiece(identify(path), span) for span in pairwise(bounds)))


def limit_records(monkeypatch, limit):
    for module in (documents, delimited, input_file, json_array, json_lines, json_scanner):
        monkeypatch.setattr(module, "MAX_RECORD", limit)


@given(
    TEXTS,
    ENCODINGS,
    COMPRESSIONS,
    FIELDS,
    st.sampled_from(["\n", "\r\n", "\n \n", "\r"]),
    st.booleans(),
    st.sampled_from(["a.jsonl", "a.json", "a.txt"]),
)
def test_json_lines_come_back_exactly(save, texts, encoding, compression, field, between, escaped, name):
    lines = [json.dumps({"score": float("nan"), field: text}, ensure_ascii=escaped) for text in texts]
    assert read(save(name, between.join(lines).encode(encoding), compression)) == texts


@given(TEXTS, st.lists(st.integers(0, 400)), st.sampled_from(["\n", "\r\n\r\n"]), st.integers(1, 8))
def test_json_lines_cut_at_any_bytes_give_each_record_and_line_number_once(save, texts, cuts, between, broken_line):
    lines = [json.dumps({"text": text}, ensure_ascii=False) for text in texts]
    lines.insert(broken_line, '{"text": "to')
    path = save("a.jsonl", between.join(lines).encode("utf-8-sig"))
    assert outcomes_in_pieces(path, cuts) == outcomes(path)
    assert len(outcomes(path)) == len(lines)


@given(
    TEXTS,
    ENCODINGS,
    COMPRESSIONS,
    st.sampled_from(["array", "strings", "wrapped", "objects"]),
    st.sampled_from([None, 0, 2]),
    st.integers(1, 40),
)
def test_json_comes_back_exactly_through_a_window_of_any_size(
    save, texts, encoding, compression, shape, indent, window
):
    records = [{"n": -1.5e10, "text": text, "ok": True} for text in texts]
    values = {"array": [records], "strings": [texts], "wrapped": [{"n": 12.5e7, "data": records}], "objects": records}
    content = "\n".join(json.dumps(value, indent=indent, ensure_ascii=window % 2) for value in values[shape])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_scanner, "BLOCK_CHARS", window)
        assert read(save("a.json", content.encode(encoding), compression)) == texts


@settings(max_examples=100)
@given(
    TEXTS,
    ENCODINGS,
    COMPRESSIONS,
    FIELDS,
    st.sampled_from([(".csv", ","), (".csv", ";"), (".csv", "\t"), (".tsv", "\t")]),
    st.sampled_from(["", "My corpus\r\n", "Exported 3 May, 2024\r\n\r\n", "# a, b, c\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(0, 2),
)
def test_tables_come_back_exactly(save, texts, encoding, compression, field, kind, title, quoting, column):
    suffix, delimiter = kind
    texts = [text.replace("\0", "") for text in texts]
    rows = [["id", "kind"], *([number, "text"] for number in range(len(texts)))]
    for row, text in zip(rows, [field, *texts], strict=True):
        row.insert(column, text)
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter, quoting=quoting).writerows(rows)
    assert read(save("a" + suffix, (title + table.getvalue()).encode(encoding), compression)) == texts


@given(TEXTS, FIELDS, st.sampled_from(["parquet", "feather", "stream"]), st.sampled_from(["string", "large_binary"]))
def test_parquet_and_arrow_come_back_exactly(save, texts, field, kind, column):
    nested = [{"body": text} for text in texts]
    columns = {"meta": nested, field: pyarrow.array(texts).cast(column)}
    path = save("no-suffix", columnar_file(columns, kind))
    assert read(path) == texts
    assert read(path, "meta.body") == texts


@given(TEXTS, st.lists(st.integers(0, 3000)), st.integers(1, 4))
def test_parquet_cut_at_any_bytes_gives_each_row_and_its_number_once(save, texts, cuts, rows):
    path = save("a.parquet", columnar_file({"text": [*map(str.encode, texts), b"\xff"]}, "parquet", rows))
    *found, invalid = outcomes_in_pieces(path, cuts)
    assert found == texts
    assert f"row {len(texts) + 1} is not valid UTF-8" in invalid


@given(st.text(" \t\r\nab\u2028é😀", max_size=300), ENCODINGS, COMPRESSIONS)
def test_plain_text_is_cut_without_losing_a_character(save, text, encoding, compression):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_reader, "MAX_SINGLE_DOCUMENT_CHARS", 20)
        patch.setattr(text_reader, "MAX_PIECE_CHARS", 8)
        found = read(save("book.txt", text.encode(encoding), compression))
    assert "".join(found) == text
    if len(text) <= 20:
        assert len(found) <= 1
    else:
        assert max(map(len, found)) <= 8


LONG_TEXT = b"x" * 1001
SAMPLE_TEXTS = [f"document {number}" for number in range(40)]
SAMPLES = {
    "a.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in SAMPLE_TEXTS).encode(),
    "a.json": json.dumps(SAMPLE_TEXTS).encode(),
    "a.csv": ("id,text\n" + "".join(f'1,"{text}"\n' for text in SAMPLE_TEXTS)).encode(),
    "a.txt": " ".join(SAMPLE_TEXTS).encode(),
}


@given(st.sampled_from(list(SAMPLES)), st.sampled_from(list(COMPRESSORS)[1:]), st.integers(1, 40))
def test_a_cut_off_compressed_file_is_never_taken_for_a_complete_one(save, name, compression, missing):
    *found, last = outcomes(save(name + compression, COMPRESSORS[compression](SAMPLES[name])[:-missing]))
    assert found == SAMPLE_TEXTS[: len(found)]
    assert f"{name}{compression}, line " in last
    assert "cut off or damaged" in last


@pytest.mark.parametrize("suffix", [".gz", ".zst", ".xz", ".bz2"])
def test_damaged_compressed_data_gets_a_message(save, suffix):
    content = COMPRESSORS[suffix](SAMPLES["a.jsonl"])
    with pytest.raises(UserError, match="compressed data is cut off or damaged"):
        read(save("a.jsonl" + suffix, content[:12] + b"\xff" * 30 + content[42:]))


@pytest.mark.parametrize("suffix", [".gz", ".zst"])
def test_every_record_before_the_damage_is_kept(save, suffix):
    *found, last = outcomes(save("a.jsonl" + suffix, COMPRESSORS[suffix](SAMPLES["a.jsonl"]) + b"not compressed"))
    assert found == SAMPLE_TEXTS
    assert "line 41 and everything after it cannot be read" in last


@settings(max_examples=100)
@given(st.sampled_from([*SAMPLES, "parquet", "feather", "stream"]), st.integers(0, 2000), st.binary(max_size=4))
def test_any_damage_gives_documents_or_a_message(save, name, at, noise):
    content = SAMPLES.get(name) or columnar_file({"text": SAMPLE_TEXTS}, name, 30)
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
        ("a.txt", b"BZh begins a bzip2 file", ["BZh begins a bzip2 file"]),
        ("a.txt.gz", b"decompressed by a browser", ["decompressed by a browser"]),
        ("a.txt.gz", zstd.compress(b"a wrong suffix"), ["a wrong suffix"]),
        ("a.txt", b"\x50\x2a\x4d\x18\1\0\0\0?" + zstd.compress(b"from pzstd"), ["from pzstd"]),
        ("a.txt", "“No mark”".encode("utf-16-be"), ["“No mark”"]),
        ("a.txt", b"\0 is a stray NUL", ["\0 is a stray NUL"]),
    ],
    ids=range(23),
)
def test_look_alikes_are_read_as_what_they_are(save, name, content, texts):
    assert read(save(name, content)) == texts


def test_a_field_is_a_key_or_a_path(save):
    path = save("a.jsonl", b'{"a.b": "key", "a": {"b": "path"}, "Turns": [{"content": "first"}]}')
    assert read(path, "a.b") == ["key"]
    assert read(path, "turns.0.content") == ["first"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "ok"}\n{"text": "cut of', "line 2 is not a complete JSON object"),
        ("piped", b'{"text": "cut of\n{"text": "ok"}', "line 1 is not a complete JSON object"),
        ("a.jsonl", b'{"text": 7}', "line 1: 'text' is 7"),
        ("a.jsonl", b'{"meta": {"body": "x"}, "id": 1}', r"only \['meta.body', 'id'\].*--text-field"),
        ("a.jsonl", rb'{"text": "half \ud83d"}', "line 1 is not valid UTF-8"),
        ("a.jsonl", b"[" * 100_000, "line 1 is not a complete JSON object"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.json", b'[{"text": "a"},\n {"text": 7}]', "line 2, item 2: 'text' is 7"),
        ("a.json", b'[{"text": "a"},\n\n {"text": "cut', "not valid JSON .* line 3"),
        ("a.json", b'[{"text": "a"}', "not valid JSON"),
        ("a.txt", b"fine\ncaf\xe9\n", "line 2 is not valid UTF-8"),
        ("a.txt", bytes(range(8)) * 9, "is binary"),
        ("a.txt", b"\1\0\2\0" * 9, "is binary"),
        ("a.csv", b"id,kind,body\n1,text,hello\n", r"only \['id', 'kind', 'body'\]"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,"cut', "line 4 is not a complete row"),
        ("a.csv", b"id,text\n1,a\n2,b\n3,c, d\n", "line 4 has 3 cells"),
        ("a.csv", b"text,text\na,b\n", "more than one column"),
        ("a.parquet", columnar_file({"body": ["a"]}, "parquet"), r"row 1 has no field .*\['body'\]"),
        ("a.parquet", columnar_file({"text": ["a"]}, "parquet")[:-9], "cannot be read as Parquet"),
        (
            "a.arrow",
            columnar_file({"text": ["a", "bb"]}, "stream").replace(b"abb", b"a\xffb"),
            "row 2 is damaged",
        ),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.xlsx", b"PK\x03\x04", "zip archive"),
    ],
    ids=range(22),
)
def test_bad_input_is_refused_with_its_place(save, name, content, message):
    with pytest.raises(UserError, match=message):
        read(save(name, content))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", b'{"text": "%s"}\n' % LONG_TEXT),
        ("a.json", b'["%s"]' % LONG_TEXT),
        ("a.csv", b"id,text\n1,%s\n" % LONG_TEXT),
        ("a.parquet", columnar_file({"text": [LONG_TEXT]})),
    ],
    ids=["jsonl", "json", "csv", "parquet"],
)
def test_a_document_past_the_limit_is_refused(save, name, content, monkeypatch):
    limit_records(monkeypatch, 1000)
    with pytest.raises(UserError, match="is over 1,000 characters"):
        read(save(name, content))


def test_a_cell_past_the_csv_modules_own_limit_is_read(save):
    assert read(save("a.csv", b"id,text\n1," + b"x" * 200_000)) == ["x" * 200_000]


def test_json_lines_continue_after_a_broken_record(save, monkeypatch):
    limit_records(monkeypatch, 1000)
    path = save("a.jsonl", b'{"text": "%s"}\n{"text": "a"}\n[]\n{"text": "b"}' % LONG_TEXT)
    too_long, first, not_an_object, second = outcomes(path)
    assert "line 1 is over 1,000" in too_long
    assert "line 3" in not_an_object
    assert [first, second] == ["a", "b"]


def test_a_table_continues_after_a_broken_row(save, monkeypatch):
    monkeypatch.setattr(delimited, "SAMPLE_CHARS", 1)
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
    monkeypatch.setattr(json_scanner, "MAX_RECORD", limit)
    monkeypatch.setattr(json_scanner, "BLOCK_CHARS", 16)
    texts = [f"article number {number}" for number in range(20)]

    def saved(items):
        content = {"tags": ["news"], "authors": [{"name": "A"}], "articles": items, "version": 2}
        return save("a.json", json.dumps(content, indent=indent).encode())

    assert read(saved(texts)) == read(saved([{"text": text} for text in texts])) == texts
    bodies = saved([{"body": text} for text in texts])
    assert read(bodies, "body") == texts
    line = 11 if indent else 1
    with pytest.raises(BrokenRecord, match=rf"line {line}, item 1 has no field 'text', only \['body'\]"):
        read(bodies)


def test_a_record_without_the_field_is_not_read_for_its_tags(save):
    record = {"body": "a text that is longer than its tags", "tags": ["news"]}
    for content in (json.dumps(record), json.dumps({"tags": ["news"]}, indent=1) * 2):
        with pytest.raises(BrokenRecord, match="has no field 'text'"):
            read(save("a.json", content.encode()))


def test_unquoted_tsv_keeps_quotes_that_first_open_a_cell_far_down(save, monkeypatch):
    monkeypatch.setattr(delimited, "SAMPLE_CHARS", 80)
    texts = ['she said "hi"'] * 9 + ['"Bye"', '"Unclosed', 'and 12"']
    assert read(save("a.tsv", "\n".join(f"id\t{text}" for text in ["text", *texts]).encode())) == texts


def test_nanoseconds_beside_a_nested_text_are_no_damage(save):
    turn = pyarrow.struct([("at", pyarrow.timestamp("ns")), ("content", pyarrow.string())])
    turns = pyarrow.array([[{"at": 1, "content": "hi"}]], pyarrow.list_(turn))
    assert read(save("a.parquet", columnar_file({"turns": turns}, "parquet")), "turns.0.content") == ["hi"]


def test_a_second_list_of_records_is_not_left_out_in_silence(save, caplog):
    content = json.dumps({"train": [{"text": "a"}], "test": [{"text": "b"}]}, indent=1)
    assert read(save("splits.json", content.encode())) == ["a"]
    assert "not the one under 'test'" in caplog.text
