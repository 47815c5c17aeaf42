import pickle

import numpy as np
import pytest
import torch

from rankwise import api
from rankwise.errors import UserError
from rankwise.model.trained import open_run
from tests.tiny import SETTINGS


def test_greedy_text_is_what_the_training_model_predicts_without_a_cache(fluent_run):
    model, ids = open_run(fluent_run).model, list(b"the")
    for _ in range(12):
        ids.append(int(model.logits(torch.tensor([ids]))[0, -1].argmax()))
    assert len(set(ids[3:])) > 2
    assert api.generate(fluent_run, "the", temperature=0, max_tokens=12) == bytes(ids[3:]).decode()


def test_a_seed_fixes_the_sample_for_a_run_and_its_export(finished_run, tmp_path):
    sample = api.generate(finished_run, "the", seed=1, top_k=5)
    assert len(sample) > 5 * SETTINGS["data.seq_len"]  # well past the context
    assert api.generate(api.export(finished_run, out=tmp_path), "the", seed=1, top_k=5) == sample
    assert api.generate(finished_run, "the", seed=2, top_k=5) != sample


def test_empty_and_overlong_prompts_are_continued(finished_run):
    assert all(api.generate(finished_run, prompt, max_tokens=5, top_k=3) for prompt in ("", "the cat " * 100))


def test_a_run_on_bare_files_takes_its_tokenizer_later(tokens, tmp_path):
    np.save(tmp_path / "ids.npy", np.fromfile(tokens / "train-00000.npy", "<u2"))
    api.train("tiny", SETTINGS | {"data.path": tmp_path / "ids.npy", "model.vocab": 320}, out=tmp_path / "run")
    with pytest.raises(UserError, match="--tokenizer"):
        api.generate(tmp_path / "run", "the")
    assert api.generate(tmp_path / "run", "the", tokenizer="bytes", top_k=3)


def test_a_nanogpt_run_speaks_its_own_characters(tmp_path):
    np.array([0, 1, 2] * 300, "<u2").tofile(tmp_path / "train.bin")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 3, "stoi": {"a": 0, " ": 1, "é": 2}}))
    api.train("tiny", SETTINGS | {"data.path": tmp_path, "model.arch": "qwen3"}, out=tmp_path / "run")
    model = api.export(tmp_path / "run", out=tmp_path / "model")
    assert api.generate(model, "a", temperature=0, max_tokens=5) == " éa é"


@pytest.mark.hub
@pytest.mark.slow
def test_a_hub_model_is_continued(published):
    name = published("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert api.generate(name, "One, two, three,", temperature=0, max_tokens=1) == " four"
