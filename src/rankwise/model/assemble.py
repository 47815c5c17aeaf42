"""Putting together the model that a run trains, still without its weights."""

import torch
from torch import nn

from rankwise.config import Config
from rankwise.core import user_code
from rankwise.model import lora
from rankwise.model.custom import build
from rankwise.model.custom.wrapper import CustomModel, TransformersModel
from rankwise.model.measured import MeasuredModel, ModelFacts
from rankwise.model.shape import Shape, resolve_shape
from rankwise.model.trainable import TrainableModel
from rankwise.model.transformer import Transformer
from rankwise.model.user_loss import ModelWithUserLoss


def assemble(config: Config, facts: ModelFacts, *, recompute: bool) -> TrainableModel:
    """Build the model with its loss. Its parameters are on the meta device, unless the model does not allow that."""
    if isinstance(facts, Shape):
        return _build_decoder(config, facts, recompute=recompute)

    model: TrainableModel
    if config.model.is_builtin:
        shape = resolve_shape(config.model, config.data.seq_len, facts.vocab)
        model = _build_decoder(config, shape, recompute=recompute)
    else:
        module = build.build_empty(config) if facts.builds_empty else build.build_fresh(config)
        if config.lora.rank:
            lora.add_adapters(module, config.lora)
        model = wrap(config, facts, module)
        if recompute:
            model.recompute_blocks()
    return add_user_loss(config, facts, model).train()


def add_user_loss(config: Config, facts: MeasuredModel, model: TrainableModel) -> TrainableModel:
    """Return the model with the loss in train.loss, if the run has one."""
    if not config.train.loss:
        return model
    blocks = model.blocks()
    if config.model.is_builtin:  # the loss may read the weights of some layers, which must then stay gathered
        blocks = [model.get_submodule(path) for path in facts.blocks]
    return ModelWithUserLoss(model, user_code.load(config.train.loss), facts.figures, blocks)


def wrap(config: Config, facts: MeasuredModel, module: nn.Module) -> CustomModel:
    """Give a user's own model or a transformers model the interface of the built-in decoder."""
    if config.model.code:
        return CustomModel(module, facts.blocks, config.optim.z_loss)
    return TransformersModel(
        module,
        facts.blocks,
        config.optim.z_loss,
        has_plain_head=facts.has_plain_head,
        separates_chats=facts.separates_chats,
    )


def _build_decoder(config: Config, shape: Shape, *, recompute: bool) -> Transformer:
    with torch.device("meta"):
        return Transformer(shape, recompute=recompute, z_loss=config.optim.z_loss)
