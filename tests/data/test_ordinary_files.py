"""Files as pandas and people write them are read, and no row is lost or joined to another without a word."""

import json
import sys

import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from rankwise.data.documents import Documents, FilePiece
from rankwise.data.readers import arrow, delimited, json_lines, json_scanner
from rankwise.data.readers.input_file import identify, is_damage
from rankwise.data.records import read_records
from rankwise.errors import UserError
from tests.data.folders import columnar_file
from tests.data.test_documents import limit_records, outcomes, outcomes_in_pieces, read, zstd

TABLE = pd.DataFrame({"id": [1, 2, 3], "title": ["a long title"] * 3, "text": ["one", None, "three é"]})
TEXTS = ["one", "", "three é"]


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def read_as(path, given_format):
    return list(Documents([FilePiece(identify(path, None, given_format), (0, path.stat().st_size))], "text"))


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_pandas_json_is_read_in_every_orientation(save, orient, indent):
    for table in (TABLE, TABLE.set_axis(["x", "y", "z"])):
        path = save("a.json", table.to_json(orient=orient, indent=indent))
        assert read(path) == TEXTS
        assert [record["id"] for _, record in read_records(path)] == [1, 2, 3]


def test_other_tables_in_json_are_read(save):
    assert read(save("a.json", json.dumps(TABLE.to_dict("list")))) == TEXTS  # this writes NaN
    assert read(save("a.json", TABLE["text"].to_json())) == TEXTS
    assert read(save("a.json", TABLE.rename(columns={"text": "body"}).to_json()), "body") == TEXTS
    with pytest.raises(UserError, match=r"only \['id', 'title'\]"):
        read(save("a.json", TABLE[["id", "title"]].to_json()))
    with pytest.raises(UserError, match='orient="records"'):
        read(save("a.json", TABLE.to_json(orient="values")))


@pytest.mark.parametrize(
    "record", [{"messages": [{"role": "user", "content": "a"}]}, {"meta": {"body": "a"}}, {"text": "a", "tags": ["b"]}]
)
def test_a_single_record_is_no_table(save, record):
    assert list(read_records(save("a.json", json.dumps(record)))) == [(1, record)]


def test_columns_may_be_longer_than_a_record(save, monkeypatch):
    limit_records(monkeypatch, 100)
    monkeypatch.setattr(json_scanner, "BLOCK_CHARS", 16)
    table = pd.concat([TABLE] * 20, ignore_index=True)
    assert read(save("a.json", json.dumps(table.to_dict("list")))) == TEXTS * 20
    path = save("a.json", table.to_json())
    assert read(path) == TEXTS * 20
    with pytest.raises(UserError, match=r"stored by columns.*lines=True"):
        list(read_records(path))


def test_a_null_is_an_empty_text_but_a_chat_is_not(save):
    assert read(save("a.jsonl", TABLE.to_json(orient="records", lines=True))) == TEXTS
    assert read(save("a.parquet", TABLE.to_parquet())) == TEXTS
    assert read(save("a.jsonl", '{"meta": null}\n{"meta": {"body": "a"}}'), "meta.body") == ["", "a"]
    with pytest.raises(UserError, match="is a chat"):
        read(save("a.jsonl", '{"text": null, "messages": [{"role": "user", "content": "a"}]}'))


@pytest.mark.parametrize(
    "text",
    [
        '{"text": "a"}\nis a record.\nIt has one field.\n',
        '{"text": "a"}\nis a record.',
        '{\n  "title": "A"\n}\n\nIt was late.\n"Go," she said.\n',
        '["a", "b"] is a list.\n',
        '[{"a": 1}, ...] and so on\n',
        "name,text\nare the columns of our table.\nIt has many rows.\n",
        "Title,Text\nWell, so it begins.\n",
        "id,text\n",
    ],
)
def test_prose_that_begins_like_records_is_prose(save, text):
    assert read(save("a.txt", text)) == [text]
    assert read_as(save("a.csv", text), "text") == [text]


def test_records_in_a_txt_file_are_records_unless_the_format_says_otherwise(save):
    texts = ["word " * 20_000, "a, b", "c"]
    table = pd.DataFrame({"id": [1, 2, 3], "text": texts})
    for content in (
        table.to_json(orient="records", lines=True),
        table.to_json(orient="records", indent=2),
        table.to_csv(),
        table.to_csv(sep="\t"),
    ):
        assert read(save("a.txt", content)) == texts
        assert read_as(save("a.txt", content), "text") == [content]
    with pytest.raises(UserError, match="add --format text"):
        read(save("a.txt", '{"title": "a"}'))
    assert read_as(save("a.txt", "text\na\nb"), "csv") == read_as(save("b.txt", '"a"\n"b"'), "jsonl") == ["a", "b"]


QUOTATION = ['"It was late.', "The road was long.", 'We got there."', "She stopped."]


def rows(texts, delimiter):
    return f"id{delimiter}text\n" + "".join(f"{number}{delimiter}{text}\n" for number, text in enumerate(texts))


@pytest.mark.parametrize("before", [0, 50])
@pytest.mark.parametrize("quotation", [QUOTATION, QUOTATION[:2]], ids=["closed", "open"])
def test_a_quotation_does_not_join_the_rows_of_a_tsv(save, monkeypatch, before, quotation):
    monkeypatch.setattr(delimited, "SAMPLE_CHARS", 200)
    texts = ["plain"] * before + quotation
    assert read(save("a.tsv", rows(texts, "\t"))) == texts


def test_rows_that_quotes_join_in_a_csv_get_a_warning(save, caplog):
    poems = ["Well, I never\ndid, you know", "Hello\nYes, sir"]
    for delimiter in ",\t":
        assert read(save("a.csv", pd.DataFrame({"text": poems}).to_csv(sep=delimiter))) == poems
    assert not caplog.text
    path = save("a.csv", rows(["plain", *QUOTATION], ","))
    assert len(read(path)) == 3
    assert "a.csv, line 3: quotes join 3 lines into one row" in caplog.text
    assert read_as(path, "unquoted") == ["plain", *QUOTATION]
    assert "takes the next 1 line with it" in outcomes(save("a.csv", rows(QUOTATION[:2], ",")))[0]


def test_blank_lines_are_counted_but_not_parsed(save, monkeypatch):
    parsed = []
    monkeypatch.setattr(json_lines, "parse_json", lambda line: parsed.append(line) or json.loads(line))
    blank = "\n \r\n" * 100_000
    path = save("a.jsonl", blank.join(["", '{"text": "a"}', '  {"text": "b"}', "7"]))
    assert outcomes(path)[:2] == ["a", "b"]
    assert len(parsed) == 3
    assert "line 600001 is not" in outcomes_in_pieces(path, [1000, 500_000, 900_000])[2]
    first, broken = outcomes(save("a.csv", ("\n" * 300_000).join(["", "id,text", "1,a", '2,"b'])))
    assert first == "a"
    assert "line 900001 is not" in broken


@pytest.mark.parametrize("kind", ["parquet", "stream"])
def test_a_long_text_that_repeats_is_unpacked_a_few_rows_at_a_time(save, monkeypatch, kind):
    monkeypatch.setattr(arrow, "MAX_UNPACKED_BYTES", 35_000)
    sizes = []
    convert = arrow._to_records
    monkeypatch.setattr(arrow, "_to_records", lambda batch: sizes.append(len(batch)) or convert(batch))
    texts = ["a" * 10_000] * 100
    column = pyarrow.array(texts).dictionary_encode() if kind == "stream" else texts
    assert read(save("a", columnar_file({"text": column}, kind, 100))) == texts
    assert max(sizes) == 3


@pytest.mark.parametrize(
    "error",
    [
        pyarrow.ArrowMemoryError("realloc of size 4096 failed"),
        OSError("ZSTD decompression failed: Allocation error : not enough memory"),
        OSError("Couldn't deserialize thrift: std::bad_alloc"),
    ],
)
def test_a_lack_of_memory_is_no_damage(error):
    with pytest.raises(MemoryError):
        is_damage(error)


def test_zstd_with_a_long_window_is_no_damage(save):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    assert read(save("a.zst", compressor.compress(b'{"text": "a"}') + compressor.flush())) == ["a"]


@pytest.mark.parametrize("shape", ['{"text": "a"}\n{"text": %s}', '[{"text": %s}]', "[%s]", '{"a": [{"b": %s}]}'])
def test_nesting_of_any_depth_gets_a_message(save, shape):
    for depth in [*range(sys.getrecursionlimit() - 150, sys.getrecursionlimit() + 30, 3), 100_000]:
        with pytest.raises(UserError):
            read(save("a.json", shape % ("[" * depth + "]" * depth)))
