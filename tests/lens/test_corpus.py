import json
from contextlib import suppress

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.data import chat
from rankwise.data.records import read_records
from rankwise.errors import UserError
from rankwise.lens.corpus import CorpusKind, PromptCorpus
from rankwise.lens.options import parse_layers
from rankwise.lens.prompts import PromptEncoder, choose_prompts
from rankwise.lens.source import ModelSource
from tests.lens.models import sentences, write_records

QUESTION = "What is 6 times 7?"
WORKED = "Six sevens are the same as seven sixes.\n#### 42"
USER = [{"role": "user", "content": QUESTION}]
CHAT = [*USER, {"role": "assistant", "content": WORKED}]
TEMPLATED = f"<user>{QUESTION}<|endoftext|><assistant>"
DAPO = {"data_source": "math_dapo", "ability": "MATH", "reward_model": {"ground_truth": "42", "style": "rule"}}
DAPO |= {"extra_info": {"index": "a"}}


@pytest.fixture(scope="module")
def tokenizer(model):
    return ModelSource(str(model)).tokenizer


def prompts_of(path, tokenizer, *, count=1000, offset=0, seed=0, skip=2, length=256, window=1024):
    encoder = PromptEncoder(tokenizer, skip, length, window, generate=False)
    prompts, _ = choose_prompts(PromptCorpus([path], "auto", 100), encoder, seed, offset, count)
    return prompts


def ids_and_halves(prompts):
    return [(prompt.id, prompt.half) for prompt in prompts]


def parts(prompt, tokenizer):
    """Return the text before the first scored position, and the text from there on."""
    return tokenizer.decode(prompt.tokens[: prompt.start]), tokenizer.decode(prompt.tokens[prompt.start :])


def write_parquet(path, records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    return path


@pytest.mark.parametrize("write", [write_records, write_parquet])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        {"messages": [{"role": turn["role"], "content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]},
        {"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": WORKED}]},
        {"prompt": QUESTION, "completion": WORKED},
        {"prompt": USER, "completion": CHAT[1:]},
        {"Prompt": QUESTION, "Response": WORKED, "messages": None},
        {"prompt": USER, "responses": [WORKED], "label": "42"},
        {"instruction": QUESTION, "input": "", "output": WORKED, "text": "Below is an instruction"},
        {"input": TEMPLATED, "output": WORKED, "gts": "42", "score": 1.0, "step": 3},
        {"input": QUESTION, "output": WORKED, "score": 5},
        {"messages": json.dumps(CHAT)},
        {"prompt": json.dumps(USER), "completion": json.dumps(CHAT[1:])},
        {"question": QUESTION, "answer": WORKED},
        {"problem": QUESTION, "solution": WORKED, "answer": "42"},
        {"problem": QUESTION, "solution": "A book has another way to do it.", "answer": "42", "generations": [WORKED]},
    ],
)
def test_only_the_response_is_scored_in_every_format(record, write, tokenizer, tmp_path):
    (prompt,) = prompts_of(write(tmp_path / "data", [record]), tokenizer)
    assert parts(prompt, tokenizer) == (TEMPLATED, WORKED)


@pytest.mark.parametrize("write", [write_records, write_parquet])
@pytest.mark.parametrize(
    "record",
    [
        DAPO | {"prompt": USER},
        {"prompt": USER, "label": WORKED},
        DAPO | {"prompt": QUESTION, "solution": WORKED, "source_prompt": USER},
        {"question": QUESTION, "answer": "42"},
        {"question": QUESTION, "answer": 42},
        {"problem": QUESTION, "answer": r"x = \frac{1}{2} \text{ or } x \in \left( -\infty, \sqrt{3} \right)"},
        {"messages": USER},
    ],
)
def test_a_label_is_never_a_response_and_duplicates_are_counted(record, write, tokenizer, tmp_path, notices):
    (prompt,) = prompts_of(write(tmp_path / "data", [record] * 10), tokenizer)
    assert tokenizer.decode(prompt.tokens) == TEMPLATED
    assert prompt.start == 2
    assert "Skipped 9: duplicate" in notices()


def test_most_answers_decide_whether_they_are_labels(tokenizer, tmp_path, notices):
    labels = [{"question": text, "answer": "7"} for text in sentences(2)]
    worked = [{"question": text, "answer": WORKED} for text in sentences(3, seed=1)]
    mostly_labels = write_records(tmp_path / "a.jsonl", labels + worked[:1])
    assert PromptCorpus([mostly_labels], "auto", 100).kind is CorpusKind.PROMPTS
    assert len(prompts_of(write_records(tmp_path / "b.jsonl", labels + worked), tokenizer)) == 3
    assert "Skipped 2: no response, or only a label" in notices()


def test_the_window_the_cap_and_the_skip_bound_the_scored_positions(tokenizer, tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"messages": CHAT}])
    context = len(tokenizer.encode(TEMPLATED))
    for options, start, length in [
        ({"window": 5}, context, context + 6),
        ({"length": context + 3}, context, context + 3),
        ({"skip": context + 2, "window": 5}, context + 2, context + 6),
    ]:
        (prompt,) = prompts_of(path, tokenizer, **options)
        assert prompt.start == start
        assert len(prompt.tokens) == length
    with pytest.raises(UserError, match="leaves no room for a response"):
        prompts_of(path, tokenizer, length=context)


def test_the_last_answer_of_a_chat_is_scored_with_or_without_a_template(model, tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"messages": CHAT * 2}])
    plain = ModelSource(str(model)).tokenizer
    plain.chat_template = None
    assert parts(prompts_of(path, plain)[0], plain) == (f"{QUESTION}\n\n{WORKED}\n\n{QUESTION}\n", WORKED)


def test_a_template_that_tells_the_date_gives_the_same_prompt_every_day(model, tmp_path):
    dated = ModelSource(str(model)).tokenizer
    dated.chat_template = '{{ strftime_now("%d %b %Y") }}' + dated.chat_template
    (prompt,) = prompts_of(write_records(tmp_path / "a.jsonl", [{"messages": CHAT}]), dated)
    assert parts(prompt, dated) == (f"01 Jan 2025{TEMPLATED}", WORKED)


def test_a_system_prompt_beside_the_messages_opens_the_chat():
    opening = [{"role": "system", "content": "Be brief."}]
    expected = chat.examples_in({"messages": opening + CHAT}, "auto")
    assert chat.examples_in({"system": "Be brief.", "conversations": CHAT}, "auto") == expected
    assert chat.examples_in({"system": "Be brief.", "messages": opening + CHAT}, "auto") == expected
    assert chat.examples_in({"system": "Be brief.", "prompt": USER, "response": WORKED}, "auto") == expected


@pytest.mark.parametrize("prompt", ['[{"a": 1}]', '[{"role": "user"}] is what?', '[{"role": "admin", "name": "Al"}]'])
def test_a_prompt_that_only_resembles_messages_is_text(prompt):
    assert chat.examples_in({"prompt": prompt}, "auto")[0].prompt == (("user", prompt),)


@pytest.mark.hub
def test_a_published_tokenizer_gets_no_start_token_that_it_would_not_add(published, tmp_path):
    tokenizer = ModelSource(published("HuggingFaceTB/SmolLM2-135M-Instruct")).tokenizer
    (text,) = prompts_of(write_records(tmp_path / "a.jsonl", [{"text": WORKED}]), tokenizer)
    (exchange,) = prompts_of(write_records(tmp_path / "b.jsonl", [{"messages": CHAT}]), tokenizer)
    assert text.tokens == tokenizer(WORKED).input_ids
    assert (
        exchange.tokens[: exchange.start] == tokenizer.apply_chat_template(USER, add_generation_prompt=True).input_ids
    )


def test_slices_adjoin_whatever_is_skipped_and_however_the_file_is_written(tokenizer, tmp_path, notices, monkeypatch):
    monkeypatch.setattr("rankwise.lens.prompts.SPARE_EXAMPLES", 0)  # so that a slice must read the corpus again
    too_short = [str(number) for number in range(300)]
    same_once_cut = ["x" * 300 + "a", "x" * 300 + "b"]
    records = [{"text": text} for text in [*sentences(30), *too_short, *same_once_cut, None]]
    path = write_records(tmp_path / "a.jsonl", records)
    complete = ids_and_halves(prompts_of(path, tokenizer, skip=8))
    assert len(complete) == 31
    assert "1: no text" in notices()
    assert "300 of those drawn: too short" in notices()
    assert "1 of those drawn: the same tokens" in notices()

    (tmp_path / "b.json").write_text(json.dumps({"data": records[::-1]}, indent=1), "utf-16")
    first = prompts_of(tmp_path / "b.json", tokenizer, skip=8, count=20)
    rest = prompts_of(write_parquet(tmp_path / "c.parquet", records), tokenizer, skip=8, offset=20)
    assert ids_and_halves(first + rest) == complete
    assert ids_and_halves(prompts_of(path, tokenizer, skip=8, seed=1)) != complete


def test_a_text_file_is_cut_into_passages(tokenizer, tmp_path):
    text = "[Scene one]\n" + "\n\n".join(sentences(40))
    (tmp_path / "book.txt").write_text(text, newline="\r\n")
    prompts = prompts_of(tmp_path / "book.txt", tokenizer)
    prompts.sort(key=lambda prompt: int(prompt.record.removeprefix("book.txt:")))
    assert len(prompts) > 10
    assert "".join(tokenizer.decode(prompt.tokens) for prompt in prompts) == text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "has no records"),
        ("a.jsonl", b'{"text": "a whole one"}\n{"text": "torn', "line 2 .*JSON"),
        ("a.jsonl", b'{"body": "words"}', r"the first has the fields \['body'\]"),
        ("a.jsonl", b'{"text": "caf\xe9 au lait"}', "line 1 is not valid UTF-8"),
        ("a.json", b'[{"text": "a"},\n]', "not valid JSON .* line 2"),
        ("a.json", b"[1, 2]", "item 1 is 1"),
        ("a.parquet", b"PAR1 and no more", "cannot be read as Parquet"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "is not a Parquet file"),
        ("a.csv", b'text\n"torn', "line 2 .*row"),
    ],
)
def test_a_bad_file_is_named_with_the_place(name, content, message, tokenizer, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        prompts_of(tmp_path / name, tokenizer)


KEYS = st.sampled_from(
    [*chat.TEXT_KEYS, *chat.CHAT_KEYS, *chat.PROMPT_KEYS, *chat.RESPONSE_KEYS, "answer", "role", "system"]
)
VALUES = st.recursive(
    st.none() | st.integers(0, 9) | st.text(max_size=4) | st.just("assistant"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(KEYS, VALUES, max_size=4), st.sampled_from(chat.FORMATS))
def test_any_record_gives_text_or_a_reason(record, corpus_format):
    with suppress(chat.Unusable):
        for example in chat.examples_in(record, corpus_format):
            turns = [part for turn in example.prompt for part in turn]
            assert all(isinstance(part, str) for part in (example.text, example.response, *turns))
            assert example.text or example.prompt


@given(st.lists(st.dictionaries(KEYS, VALUES, max_size=3), min_size=1, max_size=3), st.sampled_from([None, 2]))
def test_records_come_back_from_every_kind_of_json(tmp_path_factory, records, indent):
    path = tmp_path_factory.getbasetemp() / "records.json"
    texts = [json.dumps(records, indent=indent), json.dumps({"data": records}, indent=indent)]
    may_be_a_table = len(records) == 1 and any(isinstance(value, list | dict) for value in records[0].values())
    if not may_be_a_table:
        texts.append("\r\n".join(json.dumps(record, ensure_ascii=False) for record in records))
    for text in texts:
        path.write_text(text, "utf-8-sig")
        assert [record for _, record in read_records(path)] == records


@given(st.text("0123456789-, x", max_size=8))
def test_any_list_of_layers_is_read_or_refused(text):
    with suppress(UserError):
        layers = parse_layers(text, 12)
        assert layers == parse_layers(layers, 12) == sorted(set(layers) & set(range(12)))


def test_layers_take_ranges_and_count_from_the_end():
    assert parse_layers("8-10, 0 -1", 12) == [0, 8, 9, 10, 11]
    assert parse_layers("-3-10", 12) == [9, 10]


@pytest.mark.parametrize("text", ["", "12", "-13", "5-3", "0-12", "a"])
def test_a_bad_list_of_layers_is_refused(text):
    with pytest.raises(UserError, match="--layers"):
        parse_layers(text, 12)


def test_reasoning_in_a_field_of_its_own_is_said_to_be_unread(tokenizer, tmp_path, notices):
    empty = [*USER, CHAT[1] | {"reasoning_content": None}]
    filled = [*USER, CHAT[1] | {"reasoning_content": "Count in sevens."}]
    prompts_of(write_records(tmp_path / "a.jsonl", [{"messages": empty}]), tokenizer)
    assert "is not read" not in notices()
    records = [{"messages": filled}, {"messages": json.dumps(filled)}, {"messages": empty}]
    (prompt,) = prompts_of(write_records(tmp_path / "b.jsonl", records), tokenizer)
    assert parts(prompt, tokenizer) == (TEMPLATED, WORKED)
    assert "`reasoning_content`, in 2 of the records, is not read" in notices()
