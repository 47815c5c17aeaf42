"""The training step on one rank, against transformers and plain PyTorch."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

from rankwise.core import device as devices
from rankwise.model import weights
from rankwise.model.hf import hf_name, to_hf_config
from rankwise.model.shape import resolve_shape
from rankwise.model.transformer import Transformer
from rankwise.plan import memory
from rankwise.recipe import load_config
from rankwise.train.optim.adamw import AdamW
from rankwise.train.parallel import list_weights
from tests.tiny import assert_identical
from tests.train.trainers import build_trainer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    dist.init_process_group(devices.backend(), store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def build(device="cpu", **settings):
    """Build a trainer. In the settings' names, two underscores stand for the dot."""
    return build_trainer({key.replace("__", "."): value for key, value in settings.items()}, device)


def batch(step):
    return torch.randint(40, (1, 7, 17), generator=torch.Generator().manual_seed(step)).numpy()


def values(trainer):
    return {name: rows.local.clone() for name, rows in trainer.state().items()}


def in_transformers(trainer):
    """Return transformers' fp32 model with the same weights, and its parameters by our names."""
    config = transformers.AutoConfig.for_model(**to_hf_config(trainer.model.module.shape, eos=None))
    model = transformers.AutoModelForCausalLM.from_config(config).to(trainer.device)
    parameters = {name: model.get_parameter(hf_name(name)) for name in trainer.weights()}
    for name, rows in trainer.weights().items():
        parameters[name].data.copy_(rows.local)
    return model, parameters


def backward_in_transformers(model, ids, z_loss):
    ids = torch.from_numpy(ids).flatten(0, 1).to(model.device)
    logits = model(ids[:, :-1]).logits.flatten(0, 1)
    loss = F.cross_entropy(logits, ids[:, 1:].flatten())
    (loss + z_loss * logits.logsumexp(1).square().mean()).backward()
    return loss.detach()


def gradients(trainer):
    """Return the last step's gradients, for a trainer with the settings SHOWING_GRADIENTS."""
    return {name: trainer.state()[f"adamw.mean.{name}"].local for name in trainer.weights()}


SHOWING_GRADIENTS = {"optim__name": "adamw", "optim__beta1": 0, "optim__clip": 0, "optim__lr": 0}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("arch", "precision", "settings"),
    [
        ("olmo2", "fp32", {}),
        ("llama", "fp32", {"model__tie_embeddings": True}),
        ("qwen3", "fp32", {"train__parallel": "fsdp"}),
        ("olmo2", "bf16", {"train__keep_weights": False}),
        ("llama", "bf16", {"model__tie_embeddings": True}),
        ("qwen3", "bf16", {"train__parallel": "fsdp"}),
        pytest.param("olmo2", "bf16", {"train__compile": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_loss_and_gradients_are_those_of_transformers(device, arch, precision, settings):
    sizes = {"model__width": 32, "model__heads": 4, "model__kv_heads": 2}
    trainer = build(device, model__arch=arch, train__precision=precision, **sizes, **SHOWING_GRADIENTS, **settings)
    assert trainer.compiled == ("train__compile" in settings)
    for name, rows in trainer.weights().items():  # with uneven norms and sharp attention, no mistake cancels out
        rows.local.mul_(torch.linspace(0.5, 1.5, rows.local.shape[-1], device=device))
        if "q_proj" in name or "k_proj" in name:
            rows.local.mul_(8)
    trainer.make_bf16_copies()
    model, theirs = in_transformers(trainer)
    loss = backward_in_transformers(model, batch(1), trainer.config.optim.z_loss)
    tolerance = {"fp32": 1e-4, "bf16": 0.15}[precision]  # under autocast, transformers itself is up to 6% off
    assert trainer.step(1, batch(1))[0].item() == pytest.approx(loss.item(), rel=tolerance / 50)
    for name, ours in gradients(trainer).items():
        assert (ours - theirs[name].grad).norm() < tolerance * theirs[name].grad.norm(), name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("optimizer", "tolerance"), [("adamw", 1e-4), ("muon", 0.06)])  # torch's Muon rounds to bf16
def test_steps_match_transformers_with_torchs_own_optimizers(device, optimizer, tolerance):
    trainer = build(device, optim__name=optimizer, optim__clip=0.5, optim__muon_weight_decay=0.5, optim__z_loss=0.01)
    optim = trainer.config.optim
    start = values(trainer)
    model, theirs = in_transformers(trainer)
    hidden = [weight for name, weight in theirs.items() if name.startswith("layers.") and weight.ndim == 2]
    undecayed = [weight for weight in theirs.values() if weight.ndim == 1] + [theirs["embed_tokens.weight"]]
    decayed = [theirs["lm_head.weight"]]
    if optimizer == "adamw":
        decayed += hidden
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": undecayed, "weight_decay": 0}]
    optimizers = [torch.optim.AdamW(groups, lr=optim.lr, betas=(0.9, 0.95))]
    if optimizer == "muon":
        optimizers.append(torch.optim.Muon(hidden, lr=optim.muon_lr, weight_decay=0.5))
    schedulers = [torch.optim.lr_scheduler.LambdaLR(each, lambda done: (done + 1) / 4) for each in optimizers]

    for step in range(1, 5):
        ours = trainer.step(step, batch(step))
        loss = backward_in_transformers(model, batch(step), z_loss=0.01)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        assert norm > 0.5
        torch.testing.assert_close(ours, torch.stack([loss, norm]), rtol=tolerance, atol=0)
        for each in optimizers + schedulers:
            each.step()
        model.zero_grad()
    for name, weight in theirs.items():
        assert (trainer.weights()[name].local - weight).norm() < 2 * tolerance * (weight - start[name]).norm(), name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch_elements", [1500, 2**22])
def test_muon_in_bf16_follows_torchs_on_the_same_gradients(device, batch_elements, monkeypatch):
    monkeypatch.setitem(memory.UPDATE_ELEMENTS, device, batch_elements)
    trainer = build(device, train__precision="bf16", optim__muon_lr=0.02, optim__muon_weight_decay=2)
    parameters = trainer.model.parameters
    random = torch.Generator().manual_seed(0)
    matrices = [each for each in trainer.model.module.stored_weights() if "_proj" in each.name]
    start = values(trainer)
    theirs = {each.name: start[each.name].clone().requires_grad_() for each in matrices}
    reference = torch.optim.Muon(theirs.values(), lr=0.02, weight_decay=2)
    for _ in range(3):
        for local in parameters.values():
            local.parameter.grad = torch.randn(local.parameter.shape, generator=random).to(local.parameter)
        for name, parameter, rows, _ in matrices:
            theirs[name].grad = parameters[parameter].grad[rows.start : rows.stop].float() / 2
        trainer.optimizers[1].step(1.0, torch.tensor(2.0, device=device), torch.tensor(0.0, device=device))
        reference.step()
    for name, weight in theirs.items():
        assert (trainer.weights()[name].local - weight).norm() < 0.03 * (weight - start[name]).norm(), name
        momentum = trainer.state()[f"muon.momentum.{name}"].local
        torch.testing.assert_close(momentum, reference.state[weight]["momentum_buffer"])


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_adamw_follows_torchs_on_the_same_gradients_and_skips_exactly(device):
    trainer = build(device, train__precision="bf16", optim__weight_decay=2)
    head = list_weights(trainer.model.module, trainer.model.parameters, trainer.model.mesh)[-1]
    ours = AdamW([head], trainer.config.optim, compiled=True)
    start = head.local.clone()
    theirs = start.clone().requires_grad_()
    random = torch.Generator().manual_seed(0)
    reference = torch.optim.AdamW([theirs], betas=(0.9, 0.95), weight_decay=2)

    def step_ours(grad, lr_factor, divisor, skip):
        head.source.parameter.grad = grad
        ours.step(lr_factor, torch.tensor(divisor, device=device), torch.tensor(skip, device=device))
        assert_identical(head.source.parameter.detach(), head.local.bfloat16())

    for lr_factor in (0.5, 1.0, 0.25):
        grad = torch.randn(head.shape, generator=random).to(head.source.parameter)
        step_ours(grad, lr_factor, divisor=2.0, skip=0.0)
        theirs.grad = grad.float() / 2
        reference.param_groups[0]["lr"] = trainer.config.optim.lr * lr_factor
        reference.step()

        before = head.local.clone()
        step_ours(grad * torch.nan, lr_factor, divisor=torch.nan, skip=1.0)
        assert_identical(head.local, before)
    assert (head.local - theirs).norm() < 1e-5 * (theirs - start).norm()
    torch.testing.assert_close(ours.state()[f"adamw.square.{head.name}"].local, reference.state[theirs]["exp_avg_sq"])


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_the_bf16_copies_are_the_rounded_weights_after_each_step(optimizer):
    trainer = build(train__precision="bf16", optim__name=optimizer)
    for step in (1, 2):
        trainer.step(step, batch(step))
        for name, used in trainer.model.module.weights().items():
            is_linear = "_proj" in name or "lm_head" in name
            assert used.dtype == (torch.bfloat16 if is_linear else torch.float32)
            assert_identical(used, trainer.weights()[name].local.to(used.dtype))


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_the_micro_steps_of_a_bf16_step_are_added_up_in_fp32(parallel):
    # A sum of 64 equal gradients that was rounded to bf16 after each would be wrong by several percent.
    one = build(train__precision="bf16", train__parallel=parallel, **SHOWING_GRADIENTS)
    many = build(train__precision="bf16", train__parallel=parallel, **SHOWING_GRADIENTS)
    one.step(1, batch(1)[:, :1])
    many.step(1, batch(1)[:, :1].repeat(64, axis=0))
    for name, gradient in gradients(one).items():
        assert (gradients(many)[name] / 64 - gradient).norm() < 1e-5 * gradient.norm(), name


def test_accumulation_padding_and_recomputation_change_nothing():
    whole = build()
    pieces = build(train__activation_checkpointing=True)
    for step in range(1, 4):
        padded = torch.cat([torch.from_numpy(batch(step)[0]), torch.full((2, 17), -1)]).view(3, 3, 17)
        torch.testing.assert_close(pieces.step(step, padded.numpy()), whole.step(step, batch(step)))
    torch.testing.assert_close(values(pieces), values(whole), rtol=0, atol=1e-4)


def test_activation_checkpointing_keeps_less_for_the_backward_pass():
    def kept(trainer):
        sizes = []

        def record_size(tensor):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            trainer.step(1, batch(1))
        return sum(sizes)

    assert kept(build(train__activation_checkpointing=True)) < kept(build()) / 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize(("poison", "precision"), [(torch.nan, "fp32"), (torch.inf, "fp32"), (torch.nan, "bf16")])
def test_a_non_finite_step_changes_no_bit(device, optimizer, poison, precision):
    trainer = build(device, optim__name=optimizer, train__precision=precision)
    trainer.step(1, batch(1))
    before = values(trainer)
    hook = trainer.model.module.layers[0].mlp.down_proj.weight.register_hook(lambda grad: grad + poison)
    assert not trainer.step(2, batch(2))[1].isfinite()
    assert_identical(values(trainer), before)
    hook.remove()
    assert trainer.step(3, batch(3)).isfinite().all()


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_follows_fp32_and_keeps_fp32_state(device):
    in_bf16 = build(device, train__precision="bf16")
    in_fp32 = build(device)
    for step in range(1, 6):
        bf16_loss, _ = in_bf16.step(step, batch(step))
        fp32_loss, _ = in_fp32.step(step, batch(step))
        assert 0 < abs(bf16_loss - fp32_loss) < 0.03
    assert {tensor.dtype for tensor in values(in_bf16).values()} == {torch.float32}


@pytest.mark.gpu
def test_a_cuda_step_uses_flash_attention_and_never_waits_for_the_gpu():
    trainer = build("cuda", train__precision="bf16", model__width=128)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        trainer.step(1, batch(1))
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = trainer.step(2, batch(2))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert result.isfinite().all()


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_step_reads_no_value_back_to_the_host(optimizer, monkeypatch):
    # On a GPU, each of these methods would make the host wait.
    trainer = build(optim__name=optimizer)
    ids = batch(1)
    with monkeypatch.context() as patch:
        for method in ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__float__", "__int__"):
            patch.setattr(torch.Tensor, method, lambda *_, method=method: pytest.fail(f"Tensor.{method} in a step"))
        result = trainer.step(1, ids)
    assert result.isfinite().all()


def test_initial_weights_do_not_depend_on_how_they_are_cut():
    whole = Transformer(resolve_shape(load_config("tiny").model, 8, 300)).weights()
    weights.initialise({name: weights.Rows(tensor, 0) for name, tensor in whole.items()}, seed=3)
    parts = {name: weights.Rows(torch.empty_like(tensor[100:290]), 100) for name, tensor in whole.items()}
    weights.initialise(parts, seed=3)
    assert_identical({name: rows.local for name, rows in parts.items()}, {k: v[100:290] for k, v in whole.items()})
    rows = torch.cat([tensor for tensor in whole.values() if tensor.shape[1:] == (128,)])
    assert len(rows.unique(dim=0)) == len(rows)
    assert rows.std() == pytest.approx(0.02, rel=0.01)
