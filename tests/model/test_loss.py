import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from rankwise.model import shape
from rankwise.model.loss import HeadLoss


def make_inputs(tokens=37, vocab=101):
    """Return features, the head's weight and targets. Every fifth target is ignored."""
    random = torch.Generator().manual_seed(0)
    features = torch.randn(tokens, 8, generator=random, requires_grad=True)
    weight = torch.randn(vocab, 8, generator=random, requires_grad=True)
    targets = torch.randint(vocab, (tokens,), generator=random)
    targets[::5] = -1
    return features, weight, targets


@pytest.mark.parametrize("z_loss", [0, 0.01])
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 0.02)])
def test_loss_and_gradients_match_plain_autograd(z_loss, bf16, tolerance, monkeypatch):
    monkeypatch.setattr(shape, "MAX_CHUNK_TOKENS", 10)
    features, weight, targets = make_inputs()
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        objective, cross_entropy = HeadLoss(z_loss)(features, weight, targets)
    logits = (features @ weight.T)[targets >= 0]
    plain = F.cross_entropy(logits, targets[targets >= 0], reduction="sum")
    penalised = plain + z_loss * logits.logsumexp(1).square().sum()
    ours = [cross_entropy, objective, *torch.autograd.grad(objective * 0.3, (features, weight))]
    theirs = [plain, penalised, *torch.autograd.grad(penalised * 0.3, (features, weight))]
    for actual, expected in zip(ours, theirs, strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_uninitialised_memory_does_not_reach_the_gradients(dtype, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda tensor: torch.full_like(tensor, torch.nan))
    features, weight, targets = make_inputs()
    objective, _ = HeadLoss(0.0)(features.to(dtype), weight.to(dtype), targets)
    feature_grad, weight_grad = torch.autograd.grad(objective, (features, weight))
    assert feature_grad.isfinite().all()
    assert weight_grad.isfinite().all()


def test_no_tensor_holds_all_the_logits(monkeypatch):
    class LargestTensor(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.elements = max(self.elements, result.numel())
            return result

    monkeypatch.setattr(shape, "MAX_CHUNK_TOKENS", 100)
    inputs = make_inputs(tokens=1000, vocab=500)
    with LargestTensor() as largest:
        objective, _ = HeadLoss(0.0)(*inputs)
        objective.backward()
    assert largest.elements == 100 * 500
