"""Measuring a run's model."""

from dataclasses import replace

import torch

from rankwise.config import Config
from rankwise.core import user_code
from rankwise.model import weights
from rankwise.model.assemble import wrap
from rankwise.model.custom import build
from rankwise.model.custom.restore import check_initial
from rankwise.model.custom.structure import find_blocks
from rankwise.model.measured import MeasuredModel
from rankwise.model.shape import resolve_shape
from rankwise.model.trainable import TrainableModel
from rankwise.model.transformer import Transformer
from rankwise.model.user_loss import ModelWithUserLoss


def measure(config: Config) -> MeasuredModel:
    """Build the model of settings in which model.vocab is filled in, and measure it."""
    assert config.model.vocab is not None
    module: torch.nn.Module
    if config.model.is_builtin:
        module = Transformer(resolve_shape(config.model, config.data.seq_len))
        weights.initialise({name: weights.Rows(weight, 0) for name, weight in module.weights().items()}, seed=1)
    else:
        module = build.build_fresh(config)
        check_initial(config, module)
    blocks = find_blocks(module)
    parameters = sum(parameter.numel() for parameter in module.parameters())
    facts = MeasuredModel(
        arch=type(module).__name__,
        vocab=config.model.vocab,
        context=max(config.model.context or 0, config.data.seq_len),
        parameters=parameters,
        trained_parameters=sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad),
        block_parameters=sum(weight.numel() for path in blocks for weight in module.get_submodule(path).parameters()),
        flops=6 * parameters,
        blocks=tuple(blocks),
        builds_empty=True,
        has_plain_head=False,
        separates_chats=config.model.code is None,
        figures=(),
    )
    if not config.train.loss:
        return facts
    model = module if isinstance(module, TrainableModel) else wrap(config, facts, module)
    ids = torch.zeros(1, config.data.seq_len, dtype=torch.int64)
    result = ModelWithUserLoss(model, user_code.load(config.train.loss), ()).call_function(ids, ids)
    return replace(facts, figures=tuple(name for name in result if name != "loss"))
