"""A run on a site, for which the layout, the memory and the speed can be estimated on any number of GPUs."""

import itertools
from dataclasses import dataclass, replace
from typing import Any, Self

from rankwise.config import Config
from rankwise.core.gpus import Gpu
from rankwise.errors import UserError, ignore
from rankwise.model.measured import ModelFacts
from rankwise.plan.layout import Layout, best_layout, count_memory, fits, headroom, uses_bf16
from rankwise.plan.results import Scale
from rankwise.plan.speed import Machines, step_seconds
from rankwise.slurm.site import Site

GIB = 2**30
CLEARLY_FASTER = 0.9  # other settings are worth suggesting if they take less than this fraction of the time


@dataclass(frozen=True)
class Scenario:
    config: Config
    shape: ModelFacts
    site: Site
    gpu: Gpu
    speedup: float = 1  # the real speed divided by the estimate of speed.py, if --mfu or --like tells it

    @property
    def tokens(self) -> int:
        """The number of tokens that the run trains on."""
        return self.config.steps * self.config.tokens_per_step

    def with_train(self, **changes: Any) -> Self:
        """Return the same run with other values for some keys of the train section."""
        return replace(self, config=self.config.with_train(**changes))

    def machines(self, ranks: int) -> Machines:
        """Describe this many of the site's GPUs."""
        hardware = self.site.hardware(ranks)
        return Machines(
            gpu=self.gpu,
            node_ranks=hardware.node_ranks,
            network_bytes_per_s=self.site.network_gbps * 1e9 / 8,
            bf16=uses_bf16(self.config, hardware) and hardware.bf16,
        )

    def layout(self, ranks: int) -> Layout:
        """Return the layout that `train` would choose."""
        return best_layout(self.config, self.shape, self.site.hardware(ranks))

    def estimate(self, layout: Layout) -> Scale:
        """Estimate the memory, the time and the cost with this layout."""
        config = self.config
        ranks = layout.ranks
        hardware = self.site.hardware(ranks)
        machines = self.machines(ranks)
        tensors = count_memory(config, self.shape, hardware, layout).total
        tokens_per_s = self.speedup * config.tokens_per_step / step_seconds(config, self.shape, layout, machines)
        hours = self.tokens / tokens_per_s / 3600
        cost = None
        if self.site.cost_per_gpu_hour is not None:
            cost = self.site.cost_per_gpu_hour * hours * ranks
        return Scale(
            ranks=ranks,
            fits=fits(config, self.shape, hardware, layout),
            parallel=layout.parallel,
            micro_batch=layout.micro_batch,
            activation_checkpointing=layout.recompute,
            gpu_memory_gib=(tensors + headroom(tensors, hardware)) / GIB,
            mfu=tokens_per_s * self.shape.flops_per_token(config.data.seq_len) / ranks / machines.peak_flops,
            tokens_per_s=tokens_per_s,
            hours=hours,
            gpu_hours=hours * ranks,
            cost=cost,
        )

    def scale(self, ranks: int) -> Scale:
        """Estimate the run on this many GPUs, with its own settings."""
        return self.estimate(self.layout(ranks))

    def scale_if_possible(self, ranks: int) -> Scale | None:
        """Return `scale`, or None if train.shard_ranks does not divide this many ranks."""
        with ignore(UserError):
            return self.scale(ranks)
        return None

    def best_scale(self, ranks: int) -> Scale:
        """Estimate the run with its own settings, unless other ones are clearly faster or are the only ones to fit."""
        alternative = self._best_alternative(ranks)
        own = self.scale_if_possible(ranks)
        if own is None:
            return alternative
        is_clearly_faster = alternative.hours < CLEARLY_FASTER * own.hours
        if alternative.fits and (is_clearly_faster or not own.fits):
            return alternative
        return own

    def _best_alternative(self, ranks: int) -> Scale:
        """Try each parallelism with and without recomputation. Return the fastest that fits, or else the smallest."""
        parallelisms = ["ddp", "hsdp", "fsdp"]
        if ranks <= self.site.gpus_per_node:
            parallelisms.remove("hsdp")
        scales = []
        for parallel, recompute in itertools.product(parallelisms, (False, True)):
            changed = self.with_train(
                parallel=parallel, activation_checkpointing=recompute, micro_batch="auto", shard_ranks=None
            )
            scales.append(changed.scale(ranks))
        fitting = [scale for scale in scales if scale.fits]
        if fitting:
            return min(fitting, key=lambda scale: scale.hours)
        return min(scales, key=lambda scale: scale.gpu_memory_gib)
