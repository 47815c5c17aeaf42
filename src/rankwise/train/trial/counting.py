"""Counting a model's parameters, FLOPs and memory, for each device and precision that its run may get."""

import itertools
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses import fake_tensor

from rankwise.config import Config
from rankwise.model import lora
from rankwise.model.assemble import assemble
from rankwise.model.measured import Arithmetic, MeasuredModel, MemoryProfile
from rankwise.model.trainable import Role, TrainableModel
from rankwise.model.transformer import Block
from rankwise.train.parallel import allocate_like
from rankwise.train.trial import places
from rankwise.train.trial.building import count
from rankwise.train.trial.calling import summarise
from rankwise.train.trial.timeline import ModelSizes, find_moments
from rankwise.train.trial.tracer import TooManyOperations
from rankwise.train.trial.tracing import FakeModel

NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


def list_devices(config: Config) -> list[str]:
    """List the devices that the run may get."""
    return ["cpu", "cuda"] if config.train.device == "auto" else [config.train.device]


def count_parameters(facts: MeasuredModel, model: TrainableModel) -> MeasuredModel:
    """Fill in the sizes of the parameters and the buffers."""
    parameters = dict(model.named_parameters())
    trained = [parameter for parameter in parameters.values() if parameter.requires_grad]
    in_blocks = [parameter for block in model.blocks() for parameter in block.parameters()]
    matrices = Counter(
        (len(weight.rows), parameters[weight.parameter].shape[1])
        for weight in model.stored_weights()
        if weight.role is Role.HIDDEN_MATRIX and parameters[weight.parameter].requires_grad
    )
    return replace(
        facts,
        works_in_bf16=model.works_in_bf16(),
        parameters=count(model.parameters()),
        trained_parameters=count(trained),
        block_parameters=count(in_blocks),
        trained_block_parameters=count([parameter for parameter in in_blocks if parameter.requires_grad]),
        largest_trained=max(parameter.numel() for parameter in trained),
        hidden_matrices=tuple((*shape, number) for shape, number in matrices.items()),
        buffer_bytes=sum(buffer.nbytes for buffer in model.buffers()),
        stored_buffer_bytes=sum(buffer.nbytes for buffer in model.stored_buffers().values()),
    )


class MemoryCounter:
    """Builds the model as a rank does, and traces it."""

    def __init__(self, config: Config, facts: MeasuredModel) -> None:
        self._config = config
        model = assemble(config, facts, recompute=False)
        if config.lora.rank:
            lora.narrow_frozen_layers(model, torch.bfloat16)
        in_blocks = {parameter for block in model.blocks() for parameter in block.parameters()}
        self._in_blocks = frozenset(name for name, parameter in model.named_parameters() if parameter in in_blocks)
        decoder_layers = [module for module in model.modules() if isinstance(module, Block)]  # always recomputed
        self._model = FakeModel(model, decoder_layers or model.blocks())
        self.used: set[str] = set()  # the parameters that have got a gradient, by their names in a checkpoint
        self._stored_names = {weight.parameter: weight.name for weight in model.stored_weights()}

    def count(self, facts: MeasuredModel, logits_width: int) -> MeasuredModel:
        """Fill in the FLOPs and the memory. This raises whatever the model raises."""
        parameters = self._model.parameters
        sizes = ModelSizes(
            {name: parameter.numel() for name, parameter in parameters.items()},
            self._in_blocks,
            logits_width,
            has_user_loss=self._config.train.loss is not None,
        )
        profiles = []
        for device, arithmetic in self._list_targets(facts):
            trace = self._model.trace(device, arithmetic, self._config.data.seq_len)
            for recompute, compiled in itertools.product((False, True), repeat=2):
                moments = find_moments(trace, sizes, recompute=recompute, compiled=compiled)
                profiles.append(
                    MemoryProfile(
                        device=device, arithmetic=arithmetic, recompute=recompute, compiled=compiled, moments=moments
                    )
                )
        self.used = {self._stored_names[name] for _, name in trace.gradients}
        return replace(
            facts,
            flops=trace.tracer.flops // (trace.rows * trace.length) or facts.flops,
            operations=trace.tracer.time - len(trace.gradients),
            matmuls=trace.tracer.matmuls,
            profiles=tuple(profiles),
        )

    def count_narrow_parameters(self) -> int:
        """Count the parameters that a run in bf16 keeps only in bf16."""
        meta = torch.device("meta")
        parameters = self._model.parameters.values()
        return count([each for each in parameters if allocate_like(each, meta).dtype == torch.bfloat16])

    def fails_at(self, length: int) -> Exception | None:
        """Return the exception that a plain pass over sequences of this length raises."""
        try:
            self._model.trace("cpu", "fp32", length)
        except Exception as error:
            return error
        return None

    def _list_targets(self, facts: MeasuredModel) -> list[tuple[str, Arithmetic]]:
        precision = self._config.train.precision
        targets: list[tuple[str, Arithmetic]] = []
        for device in list_devices(self._config):
            if precision != "bf16":
                targets.append((device, "fp32"))
            if precision == "bf16" or (precision == "auto" and device == "cuda"):
                targets.append((device, "autocast"))
                if facts.works_in_bf16:
                    targets.append((device, "bf16"))
        return targets


def is_limit_of_counting(error: Any) -> bool:
    """Tell whether an exception comes from the fake tensors, and so says nothing about the model."""
    return isinstance(error, (*NEEDS_VALUES, TooManyOperations, fake_tensor.UnsupportedOperatorException, MemoryError))


def explain_failure(error: Exception) -> str:
    """Say why the memory could not be counted, as the end of a sentence."""
    place = places.of_error(error)
    where = f" (at {place})" if place else ""
    if isinstance(error, TooManyOperations):
        return str(error)
    if isinstance(error, NEEDS_VALUES):
        return f"what it computes depends on the values of its tensors{where}"
    return f"it does not run on tensors without values{where}: {summarise(error).rstrip('.')}"
