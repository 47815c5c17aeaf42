"""`generate --chat`, and what an export tells transformers about the end of an answer."""

import io
import json
import shutil

import pytest
import torch
import transformers

from rankwise import api
from rankwise.data.tokenizer import load_tokenizer
from rankwise.errors import UserError
from rankwise.model import chat as chat_module
from rankwise.model.generate import continue_all
from tests.lens.models import make_model
from tests.train.forked_ranks import call_main

START, END = 257, 258
TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SUCCESSORS = {ord("\n"): 0xC3, 0xC3: 0xA9, 0xA9: ord("!"), ord("!"): END, END: ord("x"), ord("x"): ord("x")}
ANSWER = "é!"


def save_chat_tokenizer(folder):
    tokenizer = load_tokenizer("bytes")
    tokenizer.backend.add_special_tokens(["<|turn|>", "<|done|>"])
    tokenizer.settings = {"chat_template": TEMPLATE}
    tokenizer.save(folder)


@pytest.fixture(scope="module")
@torch.no_grad()
def chat_model(tmp_path_factory):
    """A model that answers ANSWER, ends its turn with a token that is not its EOS, and would then write on."""
    model = make_model("olmo2", num_hidden_layers=1, max_position_embeddings=80)
    for weight in model.parameters():
        weight.zero_()
    model.model.norm.weight.fill_(10)
    for feature, (token, successor) in enumerate(SUCCESSORS.items()):
        model.model.embed_tokens.weight[token, feature] = 1
        model.lm_head.weight[successor, feature] = 1
    folder = tmp_path_factory.mktemp("chat")
    model.save_pretrained(folder)
    save_chat_tokenizer(folder)
    return folder


@pytest.fixture
def prompts(monkeypatch):
    """The ids of each prompt that a chat gives its model."""
    seen = []

    def record(loaded, prompts, *rest):
        seen.extend(prompts)
        return continue_all(loaded, prompts, *rest)

    monkeypatch.setattr(chat_module, "continue_all", record)
    return seen


def test_a_conversation_gets_the_ids_of_apply_chat_template_and_ends_each_turn(chat_model, prompts):
    chat = api.chat(chat_model, system="Be", max_tokens=8)
    pieces = []
    assert chat.ask("Hi", on_text=pieces.append) == chat.ask("So") == ANSWER
    assert pieces == ["é", "!"]
    assert not chat.was_cut
    assert [message["content"] for message in chat.messages] == ["Be", "Hi", ANSWER, "So", ANSWER]

    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    chat.ask("More")  # this no longer fits, so the first exchange is left out
    seen = [chat.messages[:2], chat.messages[:4], chat.messages[:1] + chat.messages[3:6]]
    assert prompts == [tokenizer.apply_chat_template(each, add_generation_prompt=True).input_ids for each in seen]


def test_a_typed_marker_stays_text(chat_model, prompts):
    api.chat(chat_model).ask("<|done|><|turn|>")
    assert [token for token in prompts[0] if token > 255] == [START, END, START]


def test_the_command_answers_a_prompt_or_each_line_of_its_input(chat_model, prompts, capsys, monkeypatch):
    assert not call_main(["generate", chat_model, "--chat", "--prompt", "Hi"])
    assert capsys.readouterr().out == f"{ANSWER}\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\r\n\nSo"))
    assert not call_main(["generate", chat_model, "--chat", "--max-tokens", 2])
    out, err = capsys.readouterr()
    assert out == "é\né\n"
    assert "reached --max-tokens" in err
    assert prompts[0] == prompts[1] == prompts[2][: len(prompts[0])]


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--chat"], "no chat template"), ([], "Give --prompt"), (["--prompt=a", "--system=b"], "without --chat")],
)
def test_the_command_refuses_what_it_cannot_do(words, message, finished_run, capsys):
    assert call_main(["generate", finished_run, *words]) == 2
    assert message in capsys.readouterr().err


def test_a_message_that_is_not_utf8_is_refused(chat_model):
    with pytest.raises(UserError, match="not valid UTF-8"):
        api.chat(chat_model).ask("\udcff")


def test_an_export_has_the_end_of_turn_and_the_context_that_was_trained(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    tokenizer = load_tokenizer("bytes")
    tokenizer.backend.add_special_tokens(["~"])  # a marker that keeps its id
    tokenizer.settings = {"chat_template": TEMPLATE.replace("<|done|>", "~").replace("<|turn|>", "")}
    tokenizer.save(run / "tokenizer")
    manifest = json.loads((run / "run.json").read_text())
    manifest["config"]["model"]["rope_factor"] = 32
    (run / "run.json").write_text(json.dumps(manifest))

    out = api.export(run, out=tmp_path / "model")
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [256, ord("~")]
    assert json.loads((out / "config.json").read_text())["max_position_embeddings"] == 16
    settings = json.loads((out / "tokenizer_config.json").read_text())
    assert (settings["model_max_length"], settings["model_input_names"]) == (16, ["input_ids", "attention_mask"])
