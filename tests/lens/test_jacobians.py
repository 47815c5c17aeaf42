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
from rankwise.lens.fast import backward, families, memory
from rankwise.lens.fast.attention import AttentionTile
from rankwise.lens.fast.mlp import MlpMethod
from rankwise.lens.source import ModelSource
from rankwise.lens.window import Layers, ScoredWindow
from tests.lens.models import FAST, GENERAL, QWEN3_4B, brute_force_jacobian, distance, make_model

WINDOW = ScoredWindow(torch.randint(256, (23,), generator=torch.Generator().manual_seed(0)).tolist(), 5)
LAYERS = Layers([0, 2], 3)
AMPLE_BUDGET = 2**32


@pytest.fixture
def by_matrices(monkeypatch):
    """Make the estimator form the MLP's matrices, as it does for a model of real size."""
    monkeypatch.setattr(memory, "CPU_FORMING_COST", 0)


def check_progress(fraction):
    assert 0 <= fraction <= 1


def by_brute_force(decoder, window=WINDOW, layers=LAYERS):
    return [
        brute_force_jacobian(decoder.model, decoder.blocks, window.tokens, window.start, source, layers.target)
        for source in layers.sources
    ]


def worst_distance(actual, expected):
    return max(distance(one.cpu(), other) for one, other in zip(actual, expected, strict=True))


def sizes(decoder, window):
    return memory.Sizes.from_config(decoder.config, window, decoder.dtype.itemsize)


@pytest.mark.parametrize("family", FAST + GENERAL)
def test_the_general_path_and_the_readout_support_every_family(family):
    decoder = Decoder(make_model(family).train())
    actual = autograd.jacobians(decoder, WINDOW, LAYERS, range(24), 7, check_progress)
    assert worst_distance(actual, by_brute_force(decoder)) < 1e-5
    tokens = decoder.batch(WINDOW.tokens)
    torch.testing.assert_close(decoder.unembed(decoder.residuals(tokens, [3])[3]), decoder.model(tokens).logits)
    assert (Estimator(decoder, LAYERS, AMPLE_BUDGET).fast_path is not None) == (family in FAST)


@pytest.mark.parametrize("family", FAST)
def test_the_fast_path_is_exact_however_its_work_is_tiled(family, monkeypatch):
    monkeypatch.setattr("rankwise.lens.fast.attention.KEYS_AT_ONCE", 8)
    decoder = Decoder(make_model(family))
    fast = backward.BackwardPass(decoder, LAYERS)
    expected = by_brute_force(decoder)
    assert all(basis.unit_columns for basis in fast.bases.values())
    for method in MlpMethod:
        large = memory.make_tiling(sizes(decoder, WINDOW), 24, on_gpu=True, mlp_method=method)
        small = replace(large, rows=13, mlp_positions=3, attention_rows=5, attention_tile=AttentionTile(4, 7))
        for tiling in (large, small):
            assert worst_distance(fast.jacobians(WINDOW, range(24), tiling, check_progress), expected) < 1e-4


def test_these_models_would_expose_an_estimator_that_ignores_attention():
    decoder = Decoder(make_model("qwen3"))
    layers = Layers([0], 3)

    def jacobian(window):
        return autograd.jacobians(decoder, window, layers, range(24), 24, check_progress)

    # With one scored position, nothing flows from one position to another.
    alone = [jacobian(ScoredWindow(WINDOW.tokens[: start + 2], start)) for start in range(5, 22)]
    assert distance(torch.stack(alone).mean(0), jacobian(WINDOW)) > 0.3


@pytest.mark.parametrize(("start", "layers"), [(0, Layers([1], 2)), (21, Layers([0, 1], 3))])
def test_the_widest_and_narrowest_windows_and_a_lower_target(start, layers):
    decoder = Decoder(make_model("olmo2"))
    window = ScoredWindow(WINDOW.tokens, start)
    assert (
        worst_distance(
            Estimator(decoder, layers, AMPLE_BUDGET)(window, check_progress), by_brute_force(decoder, window, layers)
        )
        < 1e-4
    )


def test_a_down_projection_of_low_rank_gets_the_standard_basis(by_matrices):
    decoder = Decoder(make_model("llama"))
    decoder.blocks[2].mlp.down_proj.weight[:, 3:] = 0
    decoder.blocks[3].mlp.down_proj.weight.zero_()
    estimator = Estimator(decoder, LAYERS, AMPLE_BUDGET)
    assert worst_distance(estimator(WINDOW, check_progress), by_brute_force(decoder)) < 1e-4
    assert [basis.unit_columns for basis in estimator.fast_path.bases.values()] == [0, 0, 22]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", [*FAST, "gpt2"])
def test_each_precision_is_as_close_as_its_rounding_allows(family, device):
    model = make_model(family).bfloat16().float()
    expected = by_brute_force(Decoder(model))
    bf16_tolerance = 0.03 if family in FAST else 0.1
    for dtype, tolerance in [(torch.float32, 1e-4), (torch.bfloat16, bf16_tolerance)]:
        for weight in model.to(device).parameters():
            weight.data = weight.data.to(dtype)
        estimator = Estimator(Decoder(model), LAYERS, AMPLE_BUDGET)
        assert worst_distance(estimator(WINDOW, check_progress), expected) < tolerance
        assert (estimator.fast_path is not None) == (family in FAST)
        for method in MlpMethod if estimator.fast_path else []:
            on_gpu = device == "cuda"
            tiling = memory.make_tiling(sizes(estimator.decoder, WINDOW), 24, on_gpu=on_gpu, mlp_method=method)
            actual = estimator.fast_path.jacobians(WINDOW, range(24), tiling, check_progress)
            assert worst_distance(actual, expected) < tolerance


def test_a_block_that_computes_something_else_is_left_to_autograd(notices):
    decoder = Decoder(make_model("llama"))
    decoder.blocks[1].mlp.register_forward_hook(lambda _mlp, _inputs, output: output.tanh())
    assert (
        worst_distance(Estimator(decoder, LAYERS, AMPLE_BUDGET)(WINDOW, check_progress), by_brute_force(decoder)) < 1e-5
    )
    assert "so autograd is used" in notices()


def test_a_basis_that_loses_too_much_is_dropped_before_the_fast_path_is(by_matrices):
    decoder = Decoder(make_model("llama"))
    estimator = Estimator(decoder, LAYERS, AMPLE_BUDGET)
    estimator.fast_path.bases[2].inverse.mul_(1.001)
    assert worst_distance(estimator(WINDOW, check_progress), by_brute_force(decoder)) < 1e-5
    assert estimator.fast_path.bases == {}


def test_sliding_windows_in_some_layers_and_a_model_with_a_vision_tower():
    qwen = make_model("qwen2", use_sliding_window=True, sliding_window=3, max_window_layers=2)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=make_model("gemma3_text").config, vision_config=vision)
    for model in (qwen, transformers.Gemma3ForConditionalGeneration(config)):
        decoder = Decoder(model)
        estimator = Estimator(decoder, LAYERS, AMPLE_BUDGET)
        expected = autograd.jacobians(decoder, WINDOW, LAYERS, range(24), 24, check_progress)
        assert worst_distance(estimator(WINDOW, check_progress), expected) < 1e-4
        assert estimator.fast_path


def test_attention_that_sees_the_future_is_left_to_autograd():
    assert not families.supports(make_model("gemma3_text", use_bidirectional_attention=True).config)


def test_running_out_of_memory_takes_fewer_rows_unless_the_user_chose_them(monkeypatch):
    decoder = Decoder(make_model("gpt2"))
    real = autograd.jacobians
    tried = []

    def jacobians_with_little_memory(decoder, window, layers, rows, batch, on_progress):
        tried.append(batch)
        if batch > 5:
            raise torch.OutOfMemoryError
        return real(decoder, window, layers, rows, batch, on_progress)

    monkeypatch.setattr(autograd, "jacobians", jacobians_with_little_memory)
    budget = 10 * autograd.bytes_per_row(decoder, WINDOW, LAYERS)
    assert worst_distance(Estimator(decoder, LAYERS, budget)(WINDOW, check_progress), by_brute_force(decoder)) < 1e-5
    assert tried == [9, 6, 4]
    with pytest.raises(UserError, match="Lower --dim-batch"):
        Estimator(decoder, LAYERS, budget, dim_batch=8)(WINDOW, check_progress)


def storages_in(values):
    return [value.untyped_storage() for value in tree_leaves(values) if torch.is_tensor(value)]


class PeakMemory(TorchDispatchMode):
    """Measures the most bytes that the tensors made inside the block ever take together."""

    def __init__(self):
        super().__init__()
        self.live = {}
        self.bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        new = [storage for storage in storages_in(result) if id(storage) not in self.live]
        if not new:
            return result
        inputs = {id(storage) for storage in storages_in((args, kwargs))}
        for storage in new:
            if id(storage) not in inputs and id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.bytes = max(self.bytes, sum(self.live.values()))
        return result


@pytest.mark.parametrize(("family", "budget"), [("qwen3", 9e6), ("qwen3", 15e6), ("olmo2", 15e6), ("gpt2", 15e6)])
def test_the_tensors_stay_within_the_budget(family, budget, by_matrices):
    shape = {"hidden_size": 64}
    if family in FAST:
        shape["intermediate_size"] = 200
    decoder = Decoder(make_model(family, **shape))
    estimator = Estimator(decoder, LAYERS, int(budget))
    with PeakMemory() as peak:
        estimator(ScoredWindow(list(range(200)), 20), check_progress)
    assert budget / 3 < peak.bytes <= budget


@pytest.mark.parametrize(
    ("dtype", "sweeps", "method"), [(torch.bfloat16, 1, MlpMethod.MATRICES), (torch.float32, 2, MlpMethod.INNER)]
)
def test_qwen3_4b_with_a_window_of_1024_fits_a_48_gb_gpu(dtype, sweeps, method):
    with torch.device("meta"):
        decoder = Decoder(transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**QWEN3_4B)).to(dtype))
    weights = sum(weight.nbytes for weight in decoder.model.parameters())
    budget = int(0.9 * (47e9 - weights))  # 1 GB goes to CUDA itself
    window = ScoredWindow([0] * 1281, 256)
    tiling = memory.tiling_for_budget(sizes(decoder, window), budget, on_gpu=True)
    assert weights / dtype.itemsize == pytest.approx(4.02e9, rel=0.002)
    assert tiling.rows * sweeps == 2560
    assert tiling.mlp_method is method
    assert tiling.peak_bytes <= budget


@pytest.mark.hub
@pytest.mark.slow
def test_the_fast_path_is_exact_through_all_of_a_published_model(published):
    source = ModelSource(published("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True))
    decoder = source.load(torch.device("cpu"), "fp32")
    layers = Layers(range(29), 29)
    rows = [0, 100, 507, 575]
    window = ScoredWindow(
        source.tokenizer.encode("The river rose all night, and by morning the old bridge was gone."), 9
    )
    tiling = memory.make_tiling(sizes(decoder, window), len(rows), on_gpu=False, mlp_method=MlpMethod.MATRICES)
    actual = backward.BackwardPass(decoder, layers).jacobians(window, rows, tiling, check_progress)
    assert worst_distance(actual, autograd.jacobians(decoder, window, layers, rows, 4, check_progress)) < 1e-4
