"""The training steps that `step.py` compares: rankwise's own, and a plain loop around each peer's model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from rankwise.config import Config
from rankwise.core import device as devices
from rankwise.core.architectures import NormPlacement, QkNorm
from rankwise.model.hf import to_hf_config
from rankwise.model.measured import ModelFacts
from rankwise.model.shape import Shape
from rankwise.own_code.gather import gather_code
from rankwise.plan.hardware import find_hardware
from rankwise.plan.layout import choose_layout
from rankwise.train.distributed import Communicator
from rankwise.train.initial_weights import fill_initial_weights
from rankwise.train.schedule import schedule
from rankwise.train.step import Trainer
from rankwise.train.trial.launch import try_out

Step = Callable[[np.ndarray], Tensor]  # from ids of [passes, micro-batch, seq_len + 1] to the loss
Loss = Callable[[Tensor, Tensor], Tensor]  # from inputs and targets to their mean cross-entropy
Compilation = Literal["none", "blocks", "whole"]


@dataclass(frozen=True)
class Contender:
    library: Literal["rankwise", "transformers", "olmo_core"]
    compilation: Compilation = "none"  # of a peer; rankwise follows train.compile


OURS = "rankwise"
CONTENDERS = {
    OURS: Contender("rankwise"),
    "transformers-eager": Contender("transformers"),
    "transformers-compiled": Contender("transformers", "blocks"),
    "transformers-whole": Contender("transformers", "whole"),
    "olmo-core-eager": Contender("olmo_core"),
    "olmo-core-compiled": Contender("olmo_core", "blocks"),
}


def model_module(contender: Contender, shape: Shape) -> str:
    """Name the module that brings in most of a contender's code."""
    return {
        "rankwise": "torch._dynamo",
        "transformers": f"transformers.models.{shape.arch}.modeling_{shape.arch}",
        "olmo_core": "olmo_core.nn.transformer",
    }[contender.library]


def build_step(contender: Contender, config: Config, shape: Shape, device: torch.device) -> Step:
    if contender.library == "rankwise":
        return rankwise_step(config, shape, device)
    build_model = transformers_model if contender.library == "transformers" else olmo_core_model
    model, blocks, loss_of = build_model(shape, device, contender.compilation)
    parameters = sum(weight.numel() for weight in model.parameters())
    assert parameters == shape.parameters, f"the peer has {parameters} parameters, and ours has {shape.parameters}"
    return peer_step(model, loss_of, peer_optimizers(model, blocks, config), config, device)


def rankwise_step(config: Config, shape: Shape, device: torch.device) -> Step:
    dist.init_process_group(devices.backend(), store=dist.HashStore(), rank=0, world_size=1)
    facts: ModelFacts = shape
    if not config.is_stock:
        facts = try_out(config, gather_code(config, "tiny", [], trust_code=False)).model
    trainer = Trainer(config, facts, choose_layout(config, facts, find_hardware(device.type, 1)), device)
    fill_initial_weights(trainer, None, Communicator(rank=0, size=1, local_rank=0))
    trainer.make_bf16_copies()
    return lambda ids: trainer.step(1, ids)[0]


def transformers_model(
    shape: Shape, device: torch.device, compilation: Compilation
) -> tuple[nn.Module, nn.Module, Loss]:
    """Return the model, its blocks and its loss function."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**to_hf_config(shape, eos=None), use_cache=False)
    with device:
        model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").train()
    if compilation == "blocks":
        for layer in model.model.layers:
            layer.compile()
    elif compilation == "whole":
        model.compile()  # with the output layer and the loss

    def loss_of(inputs: Tensor, targets: Tensor) -> Tensor:
        return model(inputs, labels=targets, shift_labels=targets).loss

    return model, model.model.layers, loss_of


def olmo_core_model(shape: Shape, device: torch.device, compilation: Compilation) -> tuple[nn.Module, nn.Module, Loss]:
    """Return the model, its blocks and its loss function."""
    from olmo_core.nn.feed_forward import FeedForwardConfig
    from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig

    is_post_norm = shape.architecture.norm is NormPlacement.POST
    model = TransformerConfig.llama_like(
        d_model=shape.width,
        vocab_size=shape.vocab,
        n_layers=shape.layers,
        n_heads=shape.heads,
        n_kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        feed_forward=FeedForwardConfig(hidden_size=shape.hidden, bias=False),
        qk_norm=shape.architecture.qk_norm is not QkNorm.NONE,
        use_head_qk_norm=shape.architecture.qk_norm is QkNorm.PER_HEAD,
        block_name=TransformerBlockType.reordered_norm if is_post_norm else TransformerBlockType.default,
        layer_norm_eps=shape.norm_eps,
        tie_word_embeddings=shape.tie_embeddings,
    ).build(init_device="meta")
    if compilation == "blocks":
        model.apply_compile()  # which also compiles the output layer with the loss
    model.init_weights(max_seq_len=shape.context, device=device)
    model.train()

    def loss_of(inputs: Tensor, targets: Tensor) -> Tensor:
        return model(inputs, labels=targets, return_logits=False).loss

    return model, model.blocks, loss_of


def peer_optimizers(model: nn.Module, blocks: nn.Module, config: Config) -> list[torch.optim.Optimizer]:
    """Make torch's own optimizers, with the groups and the rates that rankwise uses in its first step."""
    optim = config.optim
    rate = schedule(optim, 1, config.steps)
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    hidden_matrices = [weight for weight in blocks.parameters() if weight.ndim == 2]
    for_muon = set(hidden_matrices) if optim.name == "muon" else set()

    decayed, undecayed = [], []
    for weight in model.parameters():
        if weight.ndim == 1 or weight in embeddings:
            undecayed.append(weight)
        elif weight not in for_muon:
            decayed.append(weight)
    groups = [{"params": decayed, "weight_decay": optim.weight_decay}, {"params": undecayed, "weight_decay": 0.0}]
    adamw = torch.optim.AdamW(groups, lr=optim.lr * rate, betas=(optim.beta1, optim.beta2), fused=True)
    if not for_muon:
        return [adamw]
    return [adamw, torch.optim.Muon(hidden_matrices, lr=optim.muon_lr * rate, weight_decay=optim.muon_weight_decay)]


def peer_step(
    model: nn.Module, loss_of: Loss, optimizers: list[torch.optim.Optimizer], config: Config, device: torch.device
) -> Step:
    def step(ids: np.ndarray) -> Tensor:
        total = torch.zeros((), device=device)
        for micro_batch in devices.upload(ids, device):
            with torch.autocast(device.type, torch.bfloat16, enabled=config.train.precision == "bf16"):
                loss = loss_of(micro_batch[:, :-1].contiguous(), micro_batch[:, 1:].contiguous()) / len(ids)
            loss.backward()
            total += loss.detach()
        if config.optim.clip:
            nn.utils.clip_grad_norm_(model.parameters(), config.optim.clip, foreach=True)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return total

    return step
