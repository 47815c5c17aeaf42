"""Each command that encodes text for a model warns if the tokenizer loses some of it."""

import json
import shutil

import pytest

from rankwise import api
from rankwise.data.chat import Example
from rankwise.data.rendering.prompt import ChatPrompter
from rankwise.data.rendering.template import PLAIN_TEMPLATE
from rankwise.data.tokenizer import character_tokenizer
from rankwise.lens.corpus import PromptCorpus
from rankwise.lens.prompts import PromptEncoder
from rankwise.lens.source import ModelSource

WARNING = "drops the characters that it has no token for, such as '河'"


def ascii_tokenizer():
    tokenizer = character_tokenizer({chr(number): number for number in range(128)})
    tokenizer.backend.add_special_tokens(["</s>"])
    tokenizer.eos = 128
    return tokenizer


@pytest.fixture(scope="module")
def lossy(model, tmp_path_factory):
    """Return a model whose tokenizer has only ASCII, and was saved with dropout."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("lossy") / "model")
    tokenizer = ascii_tokenizer()
    tokenizer.backend.model.dropout = 0.5
    tokenizer.save(folder)
    return folder


def test_generate_warns(lossy, caplog):
    api.generate(lossy, "a 河", max_tokens=1)
    assert WARNING in caplog.text


def test_an_eval_task_warns(lossy, tmp_path, caplog):
    data = tmp_path / "texts.jsonl"
    data.write_text(json.dumps({"text": "a 河 text"}))
    task = {
        "task": "rivers",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
    }
    (tmp_path / "rivers.yaml").write_text(json.dumps(task))
    api.evaluate(lossy, tasks=[str(tmp_path / "rivers.yaml")])
    assert WARNING in caplog.text


def test_a_chat_prompt_warns(caplog):
    tokenizer = ascii_tokenizer()
    tokenizer.settings["chat_template"] = PLAIN_TEMPLATE
    ChatPrompter(tokenizer).encode([{"role": "user", "content": "a 河"}])
    assert WARNING in caplog.text


@pytest.mark.parametrize("example", [Example(text="a long 河 text"), Example(prompt="Why?", response="a 河 it is")])
def test_a_lens_fit_warns_and_has_no_dropout(lossy, example, caplog):
    tokenizer = ModelSource(str(lossy)).tokenizer
    assert tokenizer.backend_tokenizer.model.dropout is None
    PromptEncoder(tokenizer, 1, 64, 64, generate=False).encode(example)
    assert WARNING in caplog.text


def test_a_corpus_is_read_in_the_given_format(tmp_path):
    (tmp_path / "a.txt").write_text('{"text": "a"}')
    for given_format, text in ((None, "a"), ("text", '{"text": "a"}')):
        [drawn] = PromptCorpus([tmp_path / "a.txt"], "auto", 100, given_format).head(1, 0).examples
        assert drawn.example.text == text
