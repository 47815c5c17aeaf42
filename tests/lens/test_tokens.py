"""Fits of a few tokens' vectors, with --tokens."""

import shutil

import pytest
import torch

from rankwise.api import UserError, lens
from rankwise.cli import main
from rankwise.core import console
from rankwise.lens.decoder import Decoder
from rankwise.lens.estimator import Estimator
from rankwise.lens.window import Layers, ScoredWindow, ignore_progress
from tests.lens.fits import CHECKPOINT, assert_same_fit, fit
from tests.lens.models import FAST, brute_force_jacobian, distance, make_model


@pytest.fixture(scope="module")
def few(model, corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("few") / "lens"
    fit(model, corpus, out, tokens="c,a,b")
    return out


@pytest.mark.parametrize("family", [*FAST, "gpt2"])
def test_the_vectors_are_those_of_the_definition(family):
    model = make_model(family)
    decoder = Decoder(model)
    window = ScoredWindow([3, 1, 4, 1, 5, 9, 2, 6], 2)
    jacobian = brute_force_jacobian(model, decoder.blocks, window.tokens, window.start, 0, 3)
    expected = model.get_output_embeddings().weight[[7, 8, 200]] @ jacobian
    for dim_batch in (None, 2):
        estimator = Estimator(decoder, Layers([0], 3), 2**30, dim_batch, tokens=[7, 8, 200])
        assert distance(estimator(window, ignore_progress)[0], expected) < 1e-5
        assert (estimator.fast_path is not None) == (family in FAST)


def test_the_interventions_are_those_of_the_full_lens(few, fitted, model):
    def logits(path):
        loaded = lens.load(path, model, device="cpu")
        options = {"layers": "0-2", "max_tokens": 0}
        results = [
            lens.steer(loaded, "the cat", "c", **options),
            lens.swap(loaded, "the cat", "c", "a", **options),
            lens.ablate(loaded, "the cat", "b,c", **options),
        ]
        return torch.stack([result.after.logits for result in results])

    expected = logits(fitted / CHECKPOINT)
    torch.testing.assert_close(logits(few / CHECKPOINT), expected, atol=1e-4, rtol=0)
    assert distance(logits(few), expected) < 0.02  # the lens is stored in bf16


def test_the_lens_says_what_it_cannot_do(few, model, tmp_path):
    loaded = lens.load(few, model, device="cpu")
    with pytest.raises(UserError, match="--to is 'd', but the lens was fitted only for 'a', 'b', 'c'"):
        lens.swap(loaded, "the cat", "a", "d")
    for function in (lens.apply, lens.show, lens.decompose):
        with pytest.raises(UserError, match="fit a lens without --tokens"):
            function(loaded, "the cat")
    with pytest.raises(UserError, match="fit a lens without --tokens"):
        lens.steer(loaded, "the cat", "a", html=tmp_path / "page.html")
    assert lens.steer(loaded, "the cat", "a", max_tokens=0)._repr_html_() is None


def test_a_fit_resumes_and_merges_only_with_the_same_tokens(few, fitted, model, corpus, tmp_path, monkeypatch, notices):
    out = tmp_path / "lens"
    fit(model, corpus, out, tokens=["b", "a", "c", "a"], num_prompts=2)
    for tokens, asked in [(None, "all tokens"), ("a,b,d", "--tokens 'a', 'b', 'd'")]:
        with pytest.raises(UserError, match=f"with --tokens 'a', 'b', 'c', but this command asks for {asked}"):
            fit(model, corpus, out, tokens=tokens)
    with pytest.raises(UserError, match="with all tokens, but this command asks for --tokens 'a'"):
        fit(model, corpus, shutil.copytree(fitted, tmp_path / "full"), tokens="a")
    with pytest.raises(UserError, match="was fitted with all tokens"):
        lens.merge([out, fitted], tmp_path / "merged.pt")

    monkeypatch.setattr(console, "SECONDS_BETWEEN_LINES", 0)
    fit(model, corpus, out, tokens="a,b,c")
    assert_same_fit(out, few)
    progress = [line for line in notices().splitlines() if " of 12 prompts" in line and "%" in line]
    assert progress[0].startswith("2 of 12 prompts done (16%)")


@pytest.mark.parametrize(
    ("tokens", "message"),
    [("", "--tokens is empty"), ("a,cat", "'cat' is not one token"), (",".join("a" * 24), "Leave --tokens out")],
)
def test_bad_tokens_are_refused(tokens, message, model, corpus, tmp_path, capsys):
    words = ["--model", model, "--data", corpus, "--out", tmp_path / "lens", "--device", "cpu", "--tokens", tokens]
    assert main(["lens", "fit", *map(str, words)]) == 2
    assert message in capsys.readouterr().err
