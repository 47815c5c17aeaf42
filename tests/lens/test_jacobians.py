import weakref
from dataclasses import replace

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rankwise.errors import UserError
from rankwise.lens import autograd
from rankwise.lens.decoder import Decoder
from rankwise.lens.estimator import Estimator
from rankwise.lens.fast import backward, memory
from rankwise.lens.source import ModelSource
from rankwise.lens.window import Layers, Window
from tests.lens.models import FAST, GENERAL, distance, make_model, oracle

WINDOW = Window(torch.randint(256, (23,), generator=torch.Generator().manual_seed(0)).tolist(), 5)
LAYERS = Layers([0, 2], 3)
PLENTY = 2**32
QWEN3_4B = {"num_hidden_layers": 36, "hidden_size": 2560, "intermediate_size": 9728, "head_dim": 128}
QWEN3_4B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151936, "tie_word_embeddings": True}


def quiet(share):
    assert 0 <= share <= 1


def expected_for(decoder, window=WINDOW, layers=LAYERS):
    return [
        oracle(decoder.model, decoder.blocks, window.tokens, window.start, source, layers.target)
        for source in layers.sources
    ]


def worst(found, expected):
    return max(distance(one.cpu(), other) for one, other in zip(found, expected, strict=True))


def sizes(decoder, window):
    return memory.Sizes.of(decoder.config, len(window.tokens), window.scored, decoder.dtype.itemsize)


@pytest.mark.parametrize("family", FAST + GENERAL)
def test_the_general_path_and_the_readout_serve_every_family(family):
    decoder = Decoder(make_model(family).train())
    found = autograd.jacobians(decoder, WINDOW, LAYERS, range(24), 7, quiet)
    assert worst(found, expected_for(decoder)) < 1e-5
    tokens = decoder.batch(WINDOW.tokens)
    torch.testing.assert_close(decoder.unembed(decoder.residuals(tokens, [3])[3]), decoder.model(tokens).logits)
    assert (Estimator(decoder, LAYERS, PLENTY).sweep is not None) == (family in FAST)


@pytest.mark.parametrize("family", FAST)
def test_the_fast_path_is_exact_however_its_work_is_cut(family, monkeypatch):
    monkeypatch.setattr("rankwise.lens.fast.attention.KEYS_AT_ONCE", 8)
    decoder = Decoder(make_model(family))
    fast, expected = backward.BackwardPass(decoder, LAYERS), expected_for(decoder)
    assert all(basis.free for basis in fast.bases.values())
    for by_matrices in (True, False):
        whole = memory.cut(sizes(decoder, WINDOW), 24, on_gpu=True, by_matrices=by_matrices)
        for cuts in (whole, replace(whole, rows=13, mlp_positions=3, attention_rows=5, tile=(4, 7))):
            assert worst(fast.jacobians(WINDOW, range(24), cuts, quiet), expected) < 1e-4


def test_these_models_would_expose_an_estimator_that_ignores_attention():
    decoder = Decoder(make_model("qwen3"))
    alone = [expected_for(decoder, Window(WINDOW.tokens[: start + 2], start))[0] for start in range(5, 22)]
    assert distance(torch.stack(alone).mean(0), expected_for(decoder)[0]) > 0.3


@pytest.mark.parametrize(("start", "layers"), [(0, Layers([1], 2)), (21, Layers([0, 1], 3))])
def test_the_widest_and_narrowest_windows_and_a_lower_target(start, layers):
    decoder, window = Decoder(make_model("olmo2")), Window(WINDOW.tokens, start)
    assert worst(Estimator(decoder, layers, PLENTY)(window, quiet), expected_for(decoder, window, layers)) < 1e-4


def test_a_down_projection_of_low_rank_gets_the_ordinary_basis():
    decoder = Decoder(make_model("llama"))
    decoder.blocks[2].mlp.down_proj.weight[:, 3:] = 0
    decoder.blocks[3].mlp.down_proj.weight.zero_()
    estimator = Estimator(decoder, LAYERS, PLENTY)
    assert worst(estimator(WINDOW, quiet), expected_for(decoder)) < 1e-4
    assert [basis.free for basis in estimator.sweep.bases.values()] == [0, 0, 22]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", [*FAST, "gpt2"])
def test_each_precision_is_as_close_as_its_rounding_allows(family, device):
    model = make_model(family).bfloat16().float()
    expected = expected_for(Decoder(model))
    for dtype, tolerance in [(torch.float32, 1e-4), (torch.bfloat16, 0.03 if family in FAST else 0.1)]:
        for weight in model.to(device).parameters():
            weight.data = weight.data.to(dtype)
        estimator = Estimator(Decoder(model), LAYERS, PLENTY)
        assert worst(estimator(WINDOW, quiet), expected) < tolerance
        assert (estimator.sweep is not None) == (family in FAST)


def test_a_block_that_computes_something_else_is_left_to_autograd(notices):
    decoder = Decoder(make_model("llama"))
    decoder.blocks[1].mlp.act_fn = torch.nn.GELU()
    assert worst(Estimator(decoder, LAYERS, PLENTY)(WINDOW, quiet), expected_for(decoder)) < 1e-5
    assert "so autograd is used" in notices()


def test_a_basis_that_loses_too_much_is_dropped_before_the_fast_path_is():
    decoder = Decoder(make_model("llama"))
    estimator = Estimator(decoder, LAYERS, PLENTY)
    estimator.sweep.bases[2].inverse.mul_(1.001)
    assert worst(estimator(WINDOW, quiet), expected_for(decoder)) < 1e-5
    assert estimator.sweep.bases == {}


def test_sliding_windows_are_left_to_autograd():
    config = make_model("qwen2", use_sliding_window=True, sliding_window=64, max_window_layers=2).config
    assert not backward.serves(config)


def test_running_out_of_memory_takes_fewer_rows_unless_the_user_chose_them(monkeypatch):
    decoder, real, tried = Decoder(make_model("gpt2")), autograd.jacobians, []

    def cramped(decoder, window, layers, rows, batch, tick):
        tried.append(batch)
        if batch > 5:
            raise torch.OutOfMemoryError
        return real(decoder, window, layers, rows, batch, tick)

    monkeypatch.setattr(autograd, "jacobians", cramped)
    budget = 10 * autograd.bytes_per_row(decoder, WINDOW, LAYERS)
    assert worst(Estimator(decoder, LAYERS, budget)(WINDOW, quiet), expected_for(decoder)) < 1e-5
    assert tried == [9, 6, 4]
    with pytest.raises(UserError, match="Lower --dim-batch"):
        Estimator(decoder, LAYERS, budget, dim_batch=8)(WINDOW, quiet)


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made inside ever took together."""

    def __init__(self):
        self.live, self.most = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {id(each.untyped_storage()) for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
        for storage in (each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)):
            if id(storage) not in given and id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.most = max(self.most, sum(self.live.values()))
        return result


@pytest.mark.parametrize(("family", "budget"), [("qwen3", 9e6), ("qwen3", 15e6), ("olmo2", 15e6), ("gpt2", 15e6)])
def test_the_tensors_stay_within_the_budget(family, budget):
    decoder = Decoder(make_model(family, hidden_size=64, **{"intermediate_size": 200} if family in FAST else {}))
    estimator = Estimator(decoder, LAYERS, int(budget))
    with Peak() as peak:
        estimator(Window(list(range(200)), 20), quiet)
    assert budget / 3 < peak.most <= budget


@pytest.mark.parametrize(("dtype", "sweeps"), [(torch.bfloat16, 1), (torch.float32, 2)])
def test_qwen3_4b_with_a_window_of_1024_fits_a_48_gb_gpu(dtype, sweeps):
    with torch.device("meta"):
        decoder = Decoder(transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**QWEN3_4B)).to(dtype))
    weights = sum(weight.nbytes for weight in decoder.model.parameters())
    budget, window = int(0.9 * (47e9 - weights)), Window([0] * 1281, 256)  # 1 GB goes to CUDA itself
    cuts = memory.cut_to_fit(sizes(decoder, window), budget, on_gpu=True)
    assert (weights // dtype.itemsize // 10**7, cuts.rows * sweeps, cuts.by_matrices) == (402, 2560, True)
    assert cuts.peak <= budget


@pytest.mark.hub
@pytest.mark.slow
def test_the_fast_path_is_exact_through_all_of_a_published_model(published):
    source = ModelSource(published("HuggingFaceTB/SmolLM2-135M-Instruct"))
    decoder, layers, rows = source.load(torch.device("cpu"), "fp32"), Layers(range(29), 29), [0, 100, 507, 575]
    window = Window(source.tokenizer.encode("The river rose all night, and by morning the old bridge was gone."), 9)
    cuts = memory.cut(sizes(decoder, window), len(rows), on_gpu=False, by_matrices=True)
    found = backward.BackwardPass(decoder, layers).jacobians(window, rows, cuts, quiet)
    assert worst(found, autograd.jacobians(decoder, window, layers, rows, 4, quiet)) < 1e-4
