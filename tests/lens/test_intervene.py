"""The interventions, against plain forward hooks that follow the definitions. benchmarks/ has TransformerLens."""

import gc
import html
import json
import math
import pickle
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial

import pytest
import scipy.optimize
import torch
import transformers

from rankwise.api import UserError, lens
from rankwise.cli import main
from rankwise.lens.changes import random_direction
from rankwise.lens.pursuit import nonnegative_least_squares
from rankwise.lens.words import find_token
from tests.lens.fits import write_reference_lens
from tests.lens.models import make_model, save_model

PROMPT = "the cat sat on a mat"
TOKENS = list(PROMPT.encode())
VOCAB = 257
LAYERS = [0, 1, 2]
A, B = b"ab"


class PlainModel:
    """A model with a hook on each layer, and without a cache."""

    def __init__(self, folder, matrices):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        self.model.requires_grad_(False)
        (self.blocks,) = [part for part in self.model.modules() if isinstance(part, torch.nn.ModuleList)]
        head = self.model.get_output_embeddings().weight[:VOCAB]
        self.vectors = {layer: head @ matrix for layer, matrix in matrices.items()}

    def run(self, tokens, change=lambda layer, h: 0 * h):
        """Return the next token's logits, and by layer the output before the change and the change."""
        outputs = {}
        added = {}

        def hook(layer, _block, _inputs, output):
            outputs[layer] = (output if torch.is_tensor(output) else output[0])[0]
            added[layer] = change(layer, outputs[layer])
            changed = (outputs[layer] + added[layer])[None]
            return changed if torch.is_tensor(output) else (changed, *output[1:])

        with ExitStack() as hooks:
            for layer in LAYERS:
                hooks.enter_context(self.blocks[layer].register_forward_hook(partial(hook, layer)))
            logits = self.model(torch.tensor([tokens]), use_cache=False).logits[0, -1, :VOCAB]
        return logits, outputs, added

    def steer(self, tokens):
        def change(layer, h):
            norms = h.norm(dim=1)
            norms[: len(TOKENS)] = norms[: len(TOKENS)].median()
            vector = self.vectors[layer][A]
            return 0.4 * norms[:, None] * vector / vector.norm()

        return self.run(tokens, change)

    def swap(self, tokens):
        _, clean, _ = self.run(tokens)

        def change(layer, h):
            pair = self.vectors[layer][[A, B]].T
            wanted = torch.linalg.solve(pair.T @ pair, pair.T @ clean[layer].T)[[1, 0]]
            present = torch.linalg.solve(pair.T @ pair, pair.T @ h.T)
            return 1.5 * (pair @ (wanted - present)).T

        return self.run(tokens, change)

    def ablate(self, tokens):
        def change(layer, h):
            basis = torch.linalg.qr(self.vectors[layer][[A, B]].T).Q
            return -h @ basis @ basis.T

        return self.run(tokens, change)

    def control(self, kind, tokens):
        _, _, added = getattr(self, kind)(tokens)
        return self.run(tokens, lambda layer, _: added[layer].norm(dim=1, keepdim=True) * random_direction(24, 0))


def intervene(kind, loaded, **options):
    options = {"layers": LAYERS, "max_tokens": 4} | options
    if kind == "steer":
        return lens.steer(loaded, PROMPT, "a", **{"strength": 0.4} | options)
    if kind == "swap":
        return lens.swap(loaded, PROMPT, "a", "b", **{"strength": 1.5} | options)
    return lens.ablate(loaded, PROMPT, "a,b", **options)


@pytest.fixture(scope="module")
def loaded(fitted, model):
    return lens.load(fitted, model, device="cpu")


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gemma2", "bloom"])
def test_the_logits_and_the_texts_are_those_of_plain_hooks(family, tmp_path):
    folder = save_model(make_model(family), tmp_path / "model")
    path = tmp_path / "lens.pt"
    torch.save({"J": {layer: torch.randn(24, 24) for layer in LAYERS}, "n_prompts": 1}, path)
    loaded = lens.load(path, folder, device="cpu")
    loaded.stops = set()
    plain = PlainModel(folder, loaded.matrices)

    for kind in ("steer", "swap", "ablate"):
        result = intervene(kind, loaded)
        runs = {"before": plain.run, "after": getattr(plain, kind), "control": partial(plain.control, kind)}
        for name, run in runs.items():
            actual = getattr(result, name)
            logits, _, _ = run(TOKENS)
            torch.testing.assert_close(actual.logits, logits, atol=1e-4, rtol=0)
            assert actual.top[0].logprob == pytest.approx(float(logits.log_softmax(0).max()), abs=1e-4)
            assert actual.named[0].logprob == pytest.approx(float(logits.log_softmax(0)[A]), abs=1e-4)
            tokens = list(TOKENS)
            for _ in range(4):
                tokens.append(int(run(tokens)[0].argmax()))
            assert PROMPT + actual.text == loaded.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        assert (result.after.logits - result.before.logits).abs().max() > 0.01


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_strength_of_0_changes_nothing(dtype, fitted, model):
    loaded = lens.load(fitted, model, device="cpu", dtype=dtype)
    for kind in ("steer", "swap", "ablate"):
        result = intervene(kind, loaded, strength=0)
        assert result.before == result.after == result.control
        assert result.before.logits.equal(result.after.logits)


def test_the_seed_changes_only_the_control_and_no_hook_stays(loaded):
    reading = lens.apply(loaded, PROMPT).logits
    first = intervene("steer", loaded)
    second = intervene("steer", loaded, seed=1)
    assert first.after == second.after
    assert first.control != second.control
    assert lens.apply(loaded, PROMPT).logits.equal(reading)


def test_a_text_ends_at_a_stop_token_and_at_the_end_of_the_context(loaded, monkeypatch):
    monkeypatch.setattr(loaded, "stops", set())
    assert len(lens.steer(loaded, "a" * 256, "b", strength=100, max_tokens=10**6).after.text) == 1
    first_token = intervene("steer", loaded).before.top[0].id
    monkeypatch.setattr(loaded, "stops", {first_token})
    assert intervene("steer", loaded).before.text == ""


def test_the_default_layers_are_fitted_ones(loaded, model, tmp_path):
    assert lens.steer(loaded, PROMPT, "a", max_tokens=0).layers == [2]
    assert lens.swap(loaded, PROMPT, "a", "b", max_tokens=0).layers == [1, 2]
    torch.save({"J": {0: torch.eye(24)}, "n_prompts": 1}, tmp_path / "low.pt")
    assert lens.ablate(lens.load(tmp_path / "low.pt", model, device="cpu"), PROMPT, "a", max_tokens=0).layers == [0]


def test_a_decomposition_is_scipys_fit_on_its_support(loaded, model):
    plain = PlainModel(model, loaded.matrices)
    _, outputs, _ = plain.run(TOKENS)
    result = lens.decompose(loaded, PROMPT, k=8, layers=LAYERS, max_tokens=0)
    for layer, parts in result.parts.items():
        residual = outputs[layer][-1].double()
        vectors = plain.vectors[layer].double()
        support = [part.id for part in parts]
        weights, error = scipy.optimize.nnls(vectors[support].T, residual)
        assert 1 < len(parts) <= 8
        assert [part.weight for part in parts] == pytest.approx(weights, rel=1e-4, abs=1e-5)
        assert result.explained[layer] == pytest.approx(1 - (error / float(residual.norm())) ** 2, abs=1e-5)
        assert 0 < result.control_explained[layer] < 1

    single = lens.decompose(loaded, PROMPT, k=1, layers=[2], max_tokens=0)
    (part,) = single.parts[2]
    assert part.id == torch.cosine_similarity(plain.vectors[2], outputs[2][-1:]).argmax()
    assert part.size**2 == pytest.approx(single.explained[2], rel=1e-5)

    def remove_part(layer, h):
        change = 0 * h
        if layer == 2:
            change[-1] = -part.weight * plain.vectors[2][part.id]
        return change

    torch.testing.assert_close(single.after.logits, plain.run(TOKENS, remove_part)[0], atol=1e-4, rtol=0)


def test_the_weights_are_scipys_also_when_some_must_be_0():
    torch.manual_seed(0)
    zeros = 0
    for _ in range(100):
        vectors = (torch.randn(9, 12) + 2 * torch.randn(12)).double() * torch.randn(9, 1).mul(3).exp()
        target = torch.randn(12).double() + vectors[0] / vectors[0].norm()
        expected, _ = scipy.optimize.nnls(vectors.T, target)
        assert nonnegative_least_squares(vectors, target).tolist() == pytest.approx(expected, rel=1e-6, abs=1e-9)
        zeros += (expected == 0).sum()
    assert 100 < zeros < 800


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (lens.steer, {"token": "cat"}, r"'cat' is not one token .* 'c' \(id:99\)"),
        (lens.steer, {"token": ""}, "is empty"),
        (lens.steer, {"token": "\udcff"}, "not text"),
        (lens.steer, {"token": "id:257"}, "are 0 to 256"),
        (lens.steer, {"token": "a", "strength": math.nan}, "--strength nan should be"),
        (lens.steer, {"token": "a", "strength": math.inf}, "--strength inf should be"),
        (lens.steer, {"token": "a", "max_tokens": -1}, "--max-tokens -1 should be"),
        (lens.steer, {"token": "a", "layers": "3"}, "Choose among 0-2"),
        (lens.swap, {"from_token": "a", "to_token": "id:97"}, "are both 'a'"),
        (lens.ablate, {"token": []}, "--token is empty"),
        (lens.decompose, {"k": 0}, "from 1 to 24"),
        (lens.decompose, {"k": 25}, "from 1 to 24"),
    ],
)
def test_bad_arguments_are_refused(function, arguments, message, loaded):
    with pytest.raises(UserError, match=message):
        function(loaded, PROMPT, **arguments)


def test_vectors_without_a_direction_of_their_own_are_refused(model, tmp_path):
    empty = lens.load(write_reference_lens(tmp_path / "a.pt", torch.zeros(24, 24)), model, device="cpu")
    with pytest.raises(UserError, match="is 0 at layer 2"):
        lens.steer(empty, PROMPT, "a")
    assert lens.decompose(empty, PROMPT, max_tokens=0).parts == {2: []}
    flat = lens.load(write_reference_lens(tmp_path / "b.pt", torch.ones(24, 24)), model, device="cpu")
    with pytest.raises(UserError, match="have the same direction"):
        lens.swap(flat, PROMPT, "a", "b")
    both = lens.ablate(flat, PROMPT, "a,b", max_tokens=0)
    torch.testing.assert_close(both.after.logits, lens.ablate(flat, PROMPT, "a", max_tokens=0).after.logits)


@pytest.mark.hub
def test_a_word_means_its_token_with_a_leading_space(published):
    tokenizer = transformers.AutoTokenizer.from_pretrained(published("openai-community/gpt2"))
    for word, text in [("Paris", " Paris"), (" Paris", " Paris"), ("\n", "\n"), ("ization", "ization"), ("id:11", ",")]:
        assert tokenizer.decode(find_token(tokenizer, word, len(tokenizer), "--token")) == text
    for word in ("New York", " ization", "Paris "):
        with pytest.raises(UserError, match="not one token"):
            find_token(tokenizer, word, len(tokenizer), "--token")


def test_the_commands_print_what_the_functions_return(loaded, fitted, model, capsys):
    common = [str(fitted), "--model", str(model), "--device", "cpu", "--prompt", "hi", "--chat", "--max-tokens", "2"]
    chat = [{"role": "user", "content": "hi"}]
    commands = {
        "steer --token a --strength -2 --seed 3": lens.steer(loaded, chat, "a", strength=-2, seed=3, max_tokens=2),
        "swap --from a --to b --layers 0,1": lens.swap(loaded, chat, "a", "b", layers=[0, 1], max_tokens=2),
        "ablate --token a,b": lens.ablate(loaded, chat, ["a", "b"], max_tokens=2),
        "decompose -k 3": lens.decompose(loaded, chat, k=3, max_tokens=2),
    }
    for command, expected in commands.items():
        action, *flags = command.split()
        assert main(["lens", action, *common, *flags, "--json"]) == 0
        printed = json.loads(capsys.readouterr().out)
        for name in ("before", "after", "control"):
            assert printed[name]["text"] == getattr(expected, name).text
            assert printed[name]["top"] == [asdict(token) for token in getattr(expected, name).top]
        assert main(["lens", action, *common, *flags]) == 0
        text = capsys.readouterr().out
        assert expected.description in text
        assert f"{math.exp(expected.after.top[0].logprob):.2%}" in text
        assert text.replace("\n", "").isprintable()


def test_a_notebook_gets_the_page_but_a_result_does_not_hold_the_model(fitted, model, tmp_path):
    loaded = lens.load(fitted, model, device="cpu")
    path = tmp_path / "page.html"
    for make in (partial(lens.show, loaded, PROMPT), partial(intervene, "swap", loaded)):
        result = make(html=path)
        assert f'srcdoc="{html.escape(path.read_text())}"' in result._repr_html_()
        assert pickle.loads(pickle.dumps(result)) == result
    del loaded, make
    gc.collect()
    assert result._repr_html_() is None


def test_a_page_that_would_be_too_large_is_refused_first(loaded, tmp_path):
    with pytest.raises(UserError, match="at most 128"):
        lens.steer(loaded, "a" * 129, "b", html=tmp_path / "page.html")


@pytest.mark.browser
@pytest.mark.slow
def test_the_page_opens_on_the_last_position_with_both_runs(loaded, browser):
    result = lens.steer(loaded, "</script><img src=x> and a long end", "a", strength=3, layers=[1])
    notebook = browser.new_page()
    errors = []
    notebook.on("pageerror", errors.append)
    notebook.set_content(result._repr_html_())
    page = notebook.frame_locator("iframe")
    assert page.locator("#cell").text_content() == "Position 34, output, after"
    assert page.locator("#word").text_content() == "a"
    assert page.locator("img").count() == 0
    assert "mean over the positions 16 to 126" in page.locator("#legend").text_content()
    assert page.locator("th.changed").all_text_contents() == ["layer 1"]
    notebook.frames[1].wait_for_selector("td.chosen")
    is_at_the_end = "pane => pane.scrollLeft > 0 && pane.scrollLeft + pane.clientWidth >= pane.scrollWidth - 1"
    page.locator("#after").click()  # this waits for a few frames
    assert all(scroller.evaluate(is_at_the_end) for scroller in page.locator(".scroller").all())

    def rank_shown(pane):
        return int(page.locator(f"#{pane} td").last.locator("sup").text_content())

    def rank(run):
        return int((run.logits > run.logits[A]).sum()) + 1

    assert rank_shown("left") == rank(result.before)
    assert rank_shown("right") == rank(result.after) != rank(result.before)
    page.locator("#control").check()
    assert rank_shown("right") == rank(result.control)
    assert errors == []


@pytest.mark.gpu
def test_a_gpu_gives_the_interventions_of_the_cpu(loaded, fitted, model):
    on_gpu = lens.load(fitted, model, device="cuda", dtype="fp32")
    calls = [partial(intervene, kind) for kind in ("steer", "swap", "ablate")]
    calls.append(partial(lens.decompose, prompt=PROMPT, k=3, max_tokens=4))
    for call in calls:
        actual = call(on_gpu)
        expected = call(loaded)
        for name in ("before", "after", "control"):
            torch.testing.assert_close(getattr(actual, name).logits, getattr(expected, name).logits, atol=1e-3, rtol=0)
            assert getattr(actual, name).text == getattr(expected, name).text
