import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from rankwise.model import shape
from rankwise.model.loss import HeadLoss


def problem(tokens=37, vocab=101):
    random = torch.Generator().manual_seed(0)
    features, weight = (torch.randn(rows, 8, generator=random, requires_grad=True) for rows in (tokens, vocab))
    targets = torch.randint(vocab, (tokens,), generator=random)
    targets[::5] = -1
    return features, weight, targets


@pytest.mark.parametrize("z_loss", [0, 0.01])
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 0.02)])
def test_loss_and_gradients_are_autograds(z_loss, bf16, tolerance, monkeypatch):
    monkeypatch.setattr(shape, "MAX_CHUNK_TOKENS", 10)
    features, weight, targets = problem()
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        objective, cross_entropy = HeadLoss(z_loss)(features, weight, targets)
    logits = (features @ weight.T)[targets >= 0]
    plain = F.cross_entropy(logits, targets[targets >= 0], reduction="sum")
    penalised = plain + z_loss * logits.logsumexp(1).square().sum()
    ours = [cross_entropy, objective, *torch.autograd.grad(objective * 0.3, (features, weight))]
    theirs = [plain, penalised, *torch.autograd.grad(penalised * 0.3, (features, weight))]
    for one, other in zip(ours, theirs, strict=True):
        assert (one - other).norm() < tolerance * other.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_fresh_memory_holds_does_not_reach_the_gradients(dtype, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda tensor: torch.full_like(tensor, torch.nan))
    features, weight, targets = problem()
    objective, _ = HeadLoss(0.0)(features.to(dtype), weight.to(dtype), targets)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(objective, (features, weight)))


def test_no_tensor_holds_all_the_logits(monkeypatch):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setattr(shape, "MAX_CHUNK_TOKENS", 100)
    inputs = problem(tokens=1000, vocab=500)
    with Largest() as largest:
        HeadLoss(0.0)(*inputs)[0].backward()
    assert largest.elements == 100 * 500
