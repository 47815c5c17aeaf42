"""Using a trained model that is not the built-in decoder: eval, generate, export and model.init_from."""

import json
import re
import runpy
import shutil
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rankwise import api
from rankwise.core import user_code
from rankwise.errors import UserError
from rankwise.lens.source import ModelSource
from rankwise.model.custom.build import build_empty
from rankwise.model.custom.restore import check_initial
from rankwise.model.load import load_model
from rankwise.store.run import RunFolder
from rankwise.train import validation
from rankwise.train.job import TrainRequest
from tests.custom.conftest import GENERATION, KINDS, SHORT, TOKENIZER
from tests.custom.models import OWN, VOCAB, resolve, save_base, try_out_here
from tests.evaluation.conftest import tasks  # noqa: F401
from tests.tiny import REPOSITORY, metrics, state, write_corpus

pytestmark = pytest.mark.slow
IDS = torch.randint(VOCAB, (2, 16), generator=torch.Generator().manual_seed(0))


def logits(model, **options):
    return load_model(str(model), device="cpu", **options).model(IDS).logits


def build_own_plainly(run):
    model = user_code.load(f"{OWN}:Model")(VOCAB, 16).eval()
    saved = state(run)
    names = {"head.weight": "tokens.weight"}
    model.load_state_dict({key: saved[names.get(key, key)].view_as(old) for key, old in model.state_dict().items()})
    return model


@pytest.fixture(scope="module")
def exports(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    return {kind: api.export(runs / kind, out=folder / kind) for kind in KINDS}


@pytest.fixture
def check_child(tokens, tmp_path, monkeypatch):
    """Checks a request as `train` does before the queue."""
    monkeypatch.setattr(validation, "try_out", try_out_here)

    def check(settings, **options):
        request = TrainRequest(tmp_path / "child", "tiny", SHORT | {"data.path": tokens} | settings, 1, **options)
        return validation.check_request(RunFolder(request.out), request)

    return check


@pytest.mark.parametrize("kind", KINDS)
def test_the_run_and_its_export_have_the_loss_that_training_measured(kind, runs, exports, tokens):
    expected = pytest.approx(metrics(runs / kind)[-1]["val_loss"], abs=1e-5)
    assert api.evaluate(runs / kind, device="cpu").loss == expected
    assert api.evaluate(exports[kind], data=tokens, max_tokens=300, seq_len=16, device="cpu").loss == expected
    samples = [api.generate(model, "the", max_tokens=24, device="cpu") for model in (runs / kind, exports[kind])]
    assert samples[0] == samples[1] != ""
    assert ModelSource(str(runs / kind)).fingerprint == ModelSource(str(exports[kind])).fingerprint


def test_what_a_model_prints_stays_out_of_the_result(runs, exports, capsys):
    for model in (runs / "own", exports["own"]):
        logits(model)
        printed = capsys.readouterr()
        assert printed.out == ""
        assert "layers: 2" in printed.err


@pytest.mark.parametrize("kind", KINDS)
def test_a_child_starts_from_the_weights_of_a_parent_that_was_deleted_while_it_waited(kind, runs):
    child = runs / f"child of {kind}"
    torch.testing.assert_close(logits(child), logits(runs / kind), rtol=0, atol=1e-6)
    assert load_model(str(child)).context == load_model(str(runs / kind)).context
    assert not RunFolder(child).parent_copy.exists()


def test_a_waiting_child_keeps_its_checkpoint_when_the_parent_trains_on(finished_run, check_child, tmp_path):
    parent = shutil.copytree(finished_run, tmp_path / "parent")
    newest = (parent / "checkpoints/step-40").rename(tmp_path / "step-40")
    (tmp_path / "child").mkdir()
    check_child({"model.init_from": parent}).write()
    newest.rename(parent / "checkpoints/step-40")
    RunFolder(parent).checkpoints.prune(keep=1)
    assert check_child({"model.init_from": parent}).chosen.parent.checkpoint.step == 30
    assert state(RunFolder(tmp_path / "child").parent_copy).keys() == state(finished_run).keys()


def test_a_child_that_does_not_fit_its_parent_is_refused(runs, exports, check_child, tmp_path):
    for parent in (runs / "own", exports["own"]):
        assert check_child({"model.init_from": parent}).manifest.config.model.args["dropout"] == 0.1
        with pytest.raises(UserError, match=r"not fit.*positions"):
            check_child({"model.init_from": parent, "data.seq_len": 8})
    with pytest.raises(UserError, match=r"was trained without model\.code"):
        check_child({"model.init_from": runs / "gpt2", "model.code": f"{OWN}:Model"})

    other = load_model(str(runs / "own")).tokenizer
    other.backend.add_tokens(["cat"])
    other.save(tmp_path / "other")
    api.tokenize(write_corpus(tmp_path / "in.jsonl"), tokenizer=tmp_path / "other", out=tmp_path / "tokens")
    with pytest.raises(UserError, match="giving that model as --tokenizer"):
        check_child({"model.init_from": runs / "own", "data.path": tmp_path / "tokens"})


@pytest.mark.parametrize(("family", "weight"), [("gpt2", "h.1.mlp.c_fc.weight"), ("mixtral", "experts.1.w2.weight")])
def test_a_published_model_with_a_wrong_or_missing_weight_is_refused(family, weight, tmp_path):
    config = resolve({"model.init_from": save_base(tmp_path, family)})
    empty = build_empty(config)
    file = tmp_path / "model.safetensors"
    stored = {name.removeprefix("transformer."): value.clone() for name, value in load_file(file).items()}  # as GPT-2's
    name = next(name for name in stored if name.endswith(weight))

    save_file(stored, file)
    check_initial(config, empty)
    save_file(stored | {name: torch.zeros(3, 3)}, file)
    with pytest.raises(UserError, match=r"is \(3, 3\) instead of"):
        check_initial(config, empty)
    save_file({key: value for key, value in stored.items() if key != name}, file)
    with pytest.raises(UserError, match=r"lacks the weight|does not match its config"):
        check_initial(config, empty)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_transformers_loads_an_export_with_the_weights_of_the_checkpoint(kind, runs, exports):
    model = transformers.AutoModelForCausalLM.from_pretrained(exports[kind])
    assert model.config.model_type == kind
    saved = state(runs / kind)
    assert all(torch.equal(weight, saved[name]) for name, weight in model.named_parameters())


@pytest.mark.parametrize("name", ["llama", "mixtral", "child of llama", "child of mixtral"])
def test_an_export_keeps_the_settings_of_a_source_that_is_gone(name, runs, tmp_path):
    out = api.export(runs / name, out=tmp_path / "model")
    generation = transformers.GenerationConfig.from_pretrained(out)
    assert {key: getattr(generation, key) for key in GENERATION} == GENERATION
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert {key: getattr(tokenizer, key) for key in TOKENIZER} == TOKENIZER
    config = transformers.AutoConfig.from_pretrained(out)
    assert (config.bos_token_id, config.pad_token_id, config.max_position_embeddings) == (1, 2, 96)
    for model in (runs / name, out):
        loaded = load_model(str(model))
        assert (loaded.stops, loaded.context) == ([256, 7], 96)


@pytest.mark.filterwarnings("error::UserWarning")  # PEFT only warns of missing and unexpected weights
def test_peft_loads_the_adapters_and_agrees_with_the_merged_export(runs, exports, finished_run, tmp_path):
    adapter = api.export(runs / "lora", out=tmp_path / "adapter", adapter=True)
    by_peft = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)(IDS).logits
    torch.testing.assert_close(logits(exports["lora"]), by_peft, rtol=0, atol=1e-5)
    assert (by_peft - logits(runs / "base")).abs().max() > 0.01

    adapter = api.export(runs / "lora on a run", out=tmp_path / "other", adapter=True)
    base = api.export(RunFolder(runs / "lora on a run").parent_copy, out=tmp_path / "base")
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), adapter)
    torch.testing.assert_close(logits(runs / "lora on a run"), model(IDS).logits, rtol=0, atol=1e-5)
    with pytest.raises(UserError, match="holds only LoRA adapters"):
        logits(adapter)
    with pytest.raises(UserError, match=r"has no lora\.rank"):
        api.export(finished_run, out=tmp_path / "none", adapter=True)


def test_a_lora_run_finds_its_frozen_model_by_a_link(runs, tmp_path):
    run = RunFolder(shutil.copytree(runs / "lora", tmp_path / "run", symlinks=True))
    expected = logits(run.path)
    assert run.base_link.resolve() == (runs / "base").resolve()
    run.base_link.unlink()
    run.base_link.symlink_to(save_base(tmp_path / "other", "gpt2", seed=1))
    with pytest.raises(UserError, match="other weights than when this LoRA run started"):
        logits(run.path)

    run.base_link.unlink()
    moved = (runs / "base").rename(tmp_path / "moved")
    try:
        with pytest.raises(UserError, match=f"is gone.*ln -sfn .*{run.base_link}"):
            api.train(overrides={"train.steps": 3}, out=run.path)
        run.base_link.symlink_to(moved)
        assert torch.equal(logits(run.path), expected)
    finally:
        moved.rename(runs / "base")


def test_the_lines_in_the_docs_load_an_own_class_without_rankwise(runs, exports, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/own-code.md").read_text(), re.DOTALL)
    (lines,) = [block for block in blocks if "model.safetensors" in block]
    assert "rankwise" not in lines
    shutil.copytree(exports["own"], tmp_path / "model")
    (tmp_path / "load.py").write_text(lines.replace("my_model", OWN.stem))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    model = runpy.run_path("load.py")["model"]
    assert str(tmp_path) in str((tmp_path / sys.modules.pop("own").__file__).resolve())
    del sys.modules["layers"]
    assert torch.equal(model(IDS)[0], build_own_plainly(runs / "own")(IDS)[0])
    assert torch.equal(logits(tmp_path / "model"), model(IDS)[0])  # the import has not made it somebody else's


def test_greedy_text_of_an_own_class_goes_on_beyond_its_length(runs):
    model = build_own_plainly(runs / "own")
    ids = list(b"the cat sat ")
    for _ in range(12):
        ids.append(int(model(torch.tensor([ids[-16:]]))[0][0, -1].argmax()))
    assert api.generate(runs / "own", "the cat sat ", temperature=0, max_tokens=12) == bytes(ids[12:]).decode()
    with pytest.raises(UserError, match="beyond the 16 positions"):
        api.evaluate(runs / "own", seq_len=17)


def test_an_own_class_is_scored_on_tasks_of_every_kind(runs, tasks, tmp_path):  # noqa: F811
    run = shutil.copytree(runs / "own", tmp_path / "run")
    scores = {score.task: score.metrics for score in api.evaluate(run, tasks=[tasks], limit=1).scores}
    assert scores.keys() == {"pick", "read", "write"}
    text = json.loads((tasks / "words.jsonl").read_text().splitlines()[0])["text"].encode()
    ids = torch.tensor([256, *text])
    nats = 0
    for first in range(1, len(ids), 16):
        end = min(first + 16, len(ids))
        window_logits = build_own_plainly(run)(ids[None, max(0, end - 17) : end - 1])[0][0, first - end :]
        nats += torch.nn.functional.cross_entropy(window_logits, ids[first:end], reduction="sum").item()
    assert scores["read"]["bits_per_byte"] == pytest.approx(nats / 0.693147 / len(text), rel=1e-4)


def test_only_somebody_elses_model_class_needs_trust(runs, exports, check_child, tmp_path, monkeypatch):
    changed = shutil.copytree(exports["own"], tmp_path / "changed")
    (changed / "code/layers.py").write_text("raise SystemExit")
    with pytest.raises(UserError, match="--trust-code"):
        logits(changed)

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another home"))
    corpus = write_corpus(tmp_path / "text.jsonl", documents=1)

    def fit(model, **trust):
        options = api.lens.Options(num_prompts=1, skip_first=4, device="cpu", **trust)
        return api.lens.fit(model, corpus, tmp_path / "lens", options)

    commands = [
        lambda model, **trust: api.generate(model, "the", max_tokens=1, **trust),
        lambda model, **trust: api.evaluate(model, data=data, max_tokens=16, **trust),
        fit,
        lambda model, **trust: api.lens.load(tmp_path / "lens", model, **trust),
        lambda model, **trust: check_child({"model.init_from": model}, **trust),
    ]
    data = RunFolder(runs / "own").manifest().config.data.path
    for model in (runs / "own", exports["own"]):
        for command in commands:
            with pytest.raises(UserError, match="--trust-code"):
                command(model)
            assert command(model, trust_code=True) is not None
    with pytest.raises(UserError, match="--trust-code"):
        api.export(runs / "own", out=tmp_path / "model")
    assert api.export(runs / "gpt2", out=tmp_path / "model").exists()  # its loss is the user's, but does not run
