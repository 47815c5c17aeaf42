import re
import resource
import shutil
import signal

import pytest
import torch
import transformers

from rankwise import api
from rankwise.api import JobFailed, UserError, lens
from rankwise.core import lock
from rankwise.core.processes import handle_signals
from rankwise.lens.accumulator import JacobianSums, Origin
from rankwise.lens.decoder import Decoder
from rankwise.lens.estimator import Estimator
from rankwise.lens.prompts import Prompt
from tests.lens.fits import CHECKPOINT, LENS, assert_same_fit, checkpoint, fit, read
from tests.lens.models import brute_force_jacobian, distance, make_model, save_model, sentences, write_records
from tests.tiny import snapshot, write_jsonl


def modification_times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.iterdir()}


def assert_refused_untouched(message, model, corpus, out, **options):
    """Check that a fit in `out` is refused and changes nothing, also if only the lens is left there."""
    for _ in ("with the checkpoint", "with the lens alone"):
        before = snapshot(out)
        with pytest.raises(UserError, match=message):
            fit(model, corpus, out, **options)
        assert snapshot(out) == before
        (out / CHECKPOINT).unlink(missing_ok=True)


def test_the_lens_is_the_mean_of_the_definition_over_prompts_of_any_length(corpus, tmp_path):
    model = make_model("gpt2")
    out = tmp_path / "out"
    fit(save_model(model, tmp_path / "gpt2"), corpus, out, num_prompts=3, layers="1", target_layer=-2)
    saved = checkpoint(out)

    blocks = Decoder(model).blocks
    texts = sentences(400)
    expected_sum = 0
    for prompt in saved["prompts"]:
        line = int(prompt["record"].removeprefix("text.jsonl:"))
        tokens = list(texts[line - 1].encode())
        assert prompt["tokens"].tolist() == tokens
        expected_sum += brute_force_jacobian(model, blocks, tokens, start=16, source=1, target=2)
    assert distance(saved["jacobian_sum"][1], expected_sum) < 1e-5
    assert torch.equal(read(out / LENS)["J"][1], (saved["jacobian_sum"][1] / 3).bfloat16())


def test_the_files_have_the_keys_of_the_reference_library(fitted):
    saved = checkpoint(fitted)
    assert saved["n_done"] == 12
    assert saved["next_idx"] == 12
    assert saved["source_layers"] == [0, 1, 2]
    assert saved["target_layer"] == 3
    assert saved["skip_first"] == 16

    exported = read(fitted / LENS)
    assert exported["n_prompts"] == 12
    assert exported["source_layers"] == [0, 1, 2]
    assert exported["d_model"] == 24
    assert exported["format"] == 1
    assert "tokens" not in exported["prompts"][0]


def test_more_prompts_extend_a_fit_and_a_finished_one_is_left_alone(model, corpus, fitted, tmp_path):
    fit(model, corpus, tmp_path, num_prompts=5, dim_batch=7)
    assert fit(model, corpus, tmp_path).prompts == 12
    assert_same_fit(tmp_path, fitted)
    before = modification_times(tmp_path)
    assert fit(shutil.copytree(model, tmp_path.with_name("moved")), corpus, tmp_path).prompts == 12
    assert before == modification_times(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_seq_len": 64}, "--max-seq-len 128, but this command asks for --max-seq-len 64"),
        ({"skip_first": 4}, "--skip-first 16"),
        ({"target_layer": 2}, "--target-layer 3"),
        ({"layers": [1]}, "--layers 0-2, but this command asks for --layers 1"),
        ({"seed": 1}, "another --seed"),
        ({"offset": 1}, "1 prompts that are not among these 12"),
        ({"num_prompts": 5}, "a higher --num-prompts"),
    ],
)
def test_resuming_with_other_options_is_refused(change, message, model, corpus, fitted, tmp_path):
    assert_refused_untouched(message, model, corpus, shutil.copytree(fitted, tmp_path / "out"), **change)


def test_resuming_with_another_model_is_refused(other_model, corpus, fitted, tmp_path):
    out = shutil.copytree(fitted, tmp_path / "out")
    assert_refused_untouched("fitted with the model qwen3 .* asks for the model other", other_model, corpus, out)


def test_resuming_with_another_corpus_is_refused(model, fitted, tmp_path):
    out = shutil.copytree(fitted, tmp_path / "out")
    corpus = write_jsonl(tmp_path / "other.jsonl", sentences(20))
    assert_refused_untouched("fitted on text.jsonl .* asks for other.jsonl", model, corpus, out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_prompts": 0}, "--num-prompts 0"),
        ({"offset": 400}, "past the 400 usable prompts"),
        ({"skip_first": 127}, "Give 126 or less"),
        ({"skip_first": 100}, "too short"),
        ({"skip_longer_than": 5}, "leaves no prompt"),
        ({"layers": "3"}, "not below the target layer 3"),
        ({"target_layer": 4}, "layers are 0 to 3"),
        ({"until_error": 5}, "write 0.05"),
        ({"corpus_format": "mesages"}, "Did you mean messages"),
        ({"corpus_format": "messages"}, "leave out --corpus-format"),
        ({"generate": True}, "is plain text"),
        ({"device": "gpu"}, "not a device"),
        ({"device": "cuda:99"}, "asks for a GPU"),
    ],
)
def test_bad_options_leave_no_folder(options, message, model, corpus, tmp_path):
    with pytest.raises(UserError, match=message):
        fit(model, corpus, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_a_model_that_sees_later_tokens_is_refused(corpus, tmp_path):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=260, hidden_size=24, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.2
    )
    bert = save_model(transformers.BertLMHeadModel(config), tmp_path / "bert")
    with pytest.raises(UserError, match="sees the tokens after it"):
        fit(bert, corpus, tmp_path / "out")


def test_a_jacobian_that_is_not_finite_never_enters_the_sum(tmp_path, notices):
    model = make_model("llama")
    model.model.embed_tokens.weight.data[ord("!")] = torch.inf
    folder = save_model(model, tmp_path / "model")
    good = sentences(4)
    mixed = write_jsonl(tmp_path / "mixed.jsonl", [*good, "!" + good[0]])
    for _ in range(2):
        result = fit(folder, mixed, tmp_path / "mixed", num_prompts=5)
        assert result.prompts == 4
        assert result.left_out == ["the Jacobian of mixed.jsonl:5 is not finite"]
    assert notices().count("not finite") == 1
    fit(folder, write_jsonl(tmp_path / "good.jsonl", good), tmp_path / "good", num_prompts=4)
    torch.testing.assert_close(
        checkpoint(tmp_path / "mixed")["jacobian_sum"], checkpoint(tmp_path / "good")["jacobian_sum"]
    )
    with pytest.raises(JobFailed, match="first 3 Jacobians are not finite"):
        fit(folder, write_jsonl(tmp_path / "bad.jsonl", ["!" + text for text in good]), tmp_path / "bad")


def test_the_split_half_error_is_the_real_error_also_with_unequal_halves():
    torch.manual_seed(0)
    truth = torch.randn(1, 100, 100)
    for every in (2, 5):
        sums = JacobianSums(Origin(settings={"source_layers": [0]}))
        for number in range(40):
            prompt = Prompt(id=str(number), record="", half=int(number % every == 0), start=0, tokens=[0])
            sums.add_prompt(prompt, truth + torch.randn_like(truth))
        assert sums.errors()[0] == pytest.approx(distance(sums.total[0] / 40, truth[0]), rel=0.05)


def test_until_error_stops_at_the_first_count_that_meets_it(model, corpus, fitted, tmp_path, notices):
    goal = max(read(fitted / LENS)["split_half_error"].values()) * 1.01
    assert fit(model, corpus, tmp_path, num_prompts=4, until_error=goal).prompts == 4
    assert "above --until-error" in notices()
    for _ in range(2):
        result = fit(model, corpus, tmp_path, num_prompts=100, until_error=goal)
        assert 4 < result.prompts <= 12
        assert max(result.errors.values()) <= goal
    assert fit(model, corpus, tmp_path, num_prompts=14).prompts == 14


def test_sampled_responses_depend_on_the_prompt_alone(model, tmp_path, notices):
    corpus = write_records(tmp_path / "a.jsonl", [{"question": text, "answer": "7"} for text in sentences(9)])
    fit(model, corpus, tmp_path / "bare", num_prompts=1)
    assert "--generate fits it on responses" in notices()
    fit(model, corpus, tmp_path / "one", num_prompts=3, generate=True, response_window_len=6)
    fit(model, corpus, tmp_path / "other", num_prompts=1, offset=2, generate=True, response_window_len=6)
    one = checkpoint(tmp_path / "one")["prompts"][-1]
    other = checkpoint(tmp_path / "other")["prompts"][-1]
    assert one["tokens"].tolist() == other["tokens"].tolist()
    assert bytes(one["tokens"][: one["start"]].tolist()[-11:]) == b"<assistant>"
    assert len(one["tokens"]) == one["start"] + 7


def test_a_run_and_its_export_are_the_same_model(finished_run, corpus, tmp_path):
    fit(finished_run, corpus, tmp_path / "out", num_prompts=2, skip_first=4)
    exported = api.export(finished_run, out=tmp_path / "exported")
    assert fit(exported, corpus, tmp_path / "out", num_prompts=3, skip_first=4).prompts == 3
    assert list(lens.apply(lens.load(tmp_path / "out", finished_run), "the cat").top) == [0]


def test_ctrl_c_keeps_the_finished_prompts(model, corpus, fitted, tmp_path, monkeypatch):
    real = Estimator.__call__
    calls = []

    def interrupted(self, window, on_progress):
        calls.append(window)
        if len(calls) == 4:
            signal.raise_signal(signal.SIGINT)
        return real(self, window, on_progress)

    monkeypatch.setattr(Estimator, "__call__", interrupted)
    with pytest.raises(JobFailed, match="Stopped by SIGINT"):
        fit(model, corpus, tmp_path)
    assert lens.load(tmp_path, model).prompts == 3
    fit(model, corpus, tmp_path)
    assert len(calls) == 13
    assert_same_fit(tmp_path, fitted)


def test_a_prompt_too_long_for_memory_can_be_left_out_and_added_later(model, tmp_path, monkeypatch, notices):
    corpus = write_jsonl(tmp_path / "a.jsonl", [*sentences(3), "long " * 24])
    out = tmp_path / "out"
    real = Estimator._compute

    def compute_with_little_memory(self, window, rows, on_progress):
        if len(window.tokens) > 100:
            raise torch.OutOfMemoryError
        return real(self, window, rows, on_progress)

    with monkeypatch.context() as patch:
        patch.setattr(Estimator, "_compute", compute_with_little_memory)
        with pytest.raises(UserError, match="does not fit") as refusal:
            fit(model, corpus, out, num_prompts=4)
        advised = int(re.search(r"--skip-longer-than (\d+)", str(refusal.value))[1])
        result = fit(model, corpus, out, num_prompts=4, skip_longer_than=advised)
    assert result.prompts == 3
    assert result.left_out == ["a.jsonl:4 has 120 tokens, more than --skip-longer-than 119"]
    assert "leaves out 1 of the 4 prompts" in notices()
    assert list(read(result.path)["rejected"].values()) == result.left_out
    assert fit(model, corpus, out, num_prompts=4).left_out == []
    assert read(result.path)["n_prompts"] == 4


def test_a_failed_write_keeps_the_last_checkpoint(model, corpus, fitted, tmp_path):
    out = shutil.copytree(fitted, tmp_path / "out")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with handle_signals([signal.SIGXFSZ], lambda _: None), pytest.raises(OSError, match=r"too large.*fit-checkpoint"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        try:
            fit(model, corpus, out, num_prompts=13)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same_fit(out, fitted)
    assert not list(out.glob(".*"))


def test_a_folder_has_one_writer(model, corpus, tmp_path):
    with lock.claim(tmp_path), pytest.raises(UserError, match="is in use"):
        fit(model, corpus, tmp_path)


@pytest.mark.gpu
def test_all_gpus_give_the_lens_of_the_cpu(model, corpus, fitted, tmp_path):
    fit(model, corpus, tmp_path / "out", device="cuda", dtype="fp32")
    assert_same_fit(tmp_path / "out", fitted)
    on_gpu = lens.apply(lens.load(fitted, model, device="cuda"), "the cat").logits
    on_cpu = lens.apply(lens.load(fitted, model, device="cpu"), "the cat").logits
    assert distance(on_gpu, on_cpu) < 0.1
    prompts = write_records(tmp_path / "a.jsonl", [{"prompt": text} for text in sentences(2)])
    assert fit(model, prompts, tmp_path / "sampled", device="cuda", generate=True, response_window_len=6).prompts
