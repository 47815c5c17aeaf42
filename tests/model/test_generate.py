import pickle
from itertools import pairwise

import numpy as np
import pytest
import torch

from rankwise import api
from rankwise.errors import UserError
from rankwise.model.trained import open_run
from tests.seeded import NO_LEARNING
from tests.tiny import SETTINGS


def test_greedy_text_is_what_the_training_model_predicts_without_a_cache(seeded_run):
    model = open_run(seeded_run).model
    ids = list(b"the")
    for _ in range(12):
        best, tokens = model.logits(torch.tensor([ids]))[0, -1].topk(2)
        assert best[0] - best[1] > 0.01  # far more than rounding could change
        ids.append(int(tokens[0]))
    pairs = set(pairwise(ids[2:]))
    assert len(pairs) > len(dict(pairs))  # one letter has two successors, so the cache of earlier letters matters
    assert api.generate(seeded_run, "the", temperature=0, max_tokens=12) == bytes(ids[3:]).decode()


def test_a_seed_fixes_the_sample_for_a_run_and_its_export(seeded_run, tmp_path):
    sample = api.generate(seeded_run, "the", seed=1, top_k=5)
    assert len(sample) > 5 * SETTINGS["data.seq_len"]  # well past the context
    assert api.generate(api.export(seeded_run, out=tmp_path), "the", seed=1, top_k=5) == sample
    assert api.generate(seeded_run, "the", seed=2, top_k=5) != sample


def test_empty_and_overlong_prompts_are_continued(seeded_run):
    assert api.generate(seeded_run, "", max_tokens=5, top_k=3)
    assert api.generate(seeded_run, "the cat " * 100, max_tokens=5, top_k=3)


@pytest.mark.slow
def test_a_run_on_bare_files_takes_its_tokenizer_later(tokens, tmp_path):
    np.save(tmp_path / "ids.npy", np.fromfile(tokens / "train-00000.npy", "<u2"))
    bare_file = {"data.path": tmp_path / "ids.npy", "model.vocab": 320, "train.steps": 4}
    api.train("tiny", SETTINGS | NO_LEARNING | bare_file, out=tmp_path / "run")
    with pytest.raises(UserError, match="--tokenizer"):
        api.generate(tmp_path / "run", "the")
    assert api.generate(tmp_path / "run", "the", tokenizer="bytes", top_k=3, max_tokens=20)


@pytest.mark.slow
def test_a_nanogpt_run_writes_its_own_characters(tmp_path):
    """Each character has only one successor, so any run that trains at all learns the text."""
    np.array([0, 1, 2] * 300, "<u2").tofile(tmp_path / "train.bin")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 3, "stoi": {"a": 0, " ": 1, "é": 2}}))
    api.train("tiny", SETTINGS | {"data.path": tmp_path, "model.arch": "qwen3"}, out=tmp_path / "run")
    model = api.export(tmp_path / "run", out=tmp_path / "model")
    assert api.generate(model, "a", temperature=0, max_tokens=5) == " éa é"


@pytest.mark.hub
@pytest.mark.slow
def test_a_hub_model_is_continued(published):
    name = published("openai-community/gpt2", weights=True)
    assert api.generate(name, "One, two, three,", temperature=0, max_tokens=1) == " four"
