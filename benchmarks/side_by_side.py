"""Trains many small models at once on one GPU, with rankwise's own step, first weights and order of the data.

Alone, such a model keeps a GPU waiting for the host. Here each run's step is recorded as a CUDA graph, and is replayed
on a stream of its own. On a CPU, the runs simply take turns. Only that way has been run: the graphs are untried.
"""

import gc
import os
from collections.abc import Iterator, Sequence
from functools import cache
from unittest import mock

import numpy as np
import torch

from rankwise.config import Config, DataConfig
from rankwise.core.hardware import Hardware
from rankwise.data.batches import Batches, count_sequences
from rankwise.data.corpus import Corpus, open_corpus
from rankwise.data.order import sequence_at
from rankwise.model.shape import resolve_shape
from rankwise.model.weights import initialise
from rankwise.plan.layout import choose_layout
from rankwise.train.optim.muon import momentum_at
from rankwise.train.schedule import schedule
from rankwise.train.step import MicroBatch, Trainer

STREAMS = 32  # torch has no more
VALIDATION_ROWS = 128

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", str(STREAMS))
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
AT_ONCE = STREAMS if DEVICE.type == "cuda" else 1
cached_sequence_at = cache(sequence_at)


@cache
def read_corpus(path: str) -> Corpus:
    return open_corpus(DataConfig(path=path))


@cache
def upload_tokens(path: str) -> torch.Tensor:
    stream = read_corpus(path).train
    return torch.from_numpy(stream.read(0, len(stream))).to(DEVICE)


@cache
def read_validation(path: str, seq_len: int, vocab: int, tokens: int) -> list[np.ndarray]:
    batches = Batches(seq_len, VALIDATION_ROWS, VALIDATION_ROWS, vocab, rank=0, ranks=1)
    return list(batches.validation(read_corpus(path).val, tokens))


@cache
def make_streams() -> list[torch.cuda.Stream | None]:
    return [torch.cuda.Stream() if DEVICE.type == "cuda" else None for _ in range(AT_ONCE)]


class ReplayedTrainer(Trainer):
    """A trainer that looks up its batch, its rate and its momentum on the device, so that a graph can hold its step."""

    def __init__(self, config: Config) -> None:
        config = config.with_train(compile=False, micro_batch=config.train.batch, parallel="ddp")
        seq_len = config.data.seq_len
        self.shape = resolve_shape(config.model, seq_len, read_corpus(config.data.path).vocab)
        layout = choose_layout(config, self.shape, Hardware(DEVICE.type, 1, 1, 2**36, bf16=True))
        super().__init__(config, self.shape, layout, DEVICE)
        initialise(self.weights(), config.train.seed, config.init, config.model.arch)
        self.make_bf16_copies()

        self.tokens = upload_tokens(config.data.path)
        sequences = count_sequences(len(self.tokens), seq_len)
        positions = range(config.steps * config.train.batch)
        order = [cached_sequence_at(position, sequences, config.train.seed) for position in positions]
        self.starts = torch.tensor(order, device=DEVICE).view(config.steps, -1, 1) * seq_len
        self.offsets = torch.arange(seq_len + 1, device=DEVICE)
        steps = range(1, config.steps + 1)
        factors = [(schedule(config.optim, step, config.steps), momentum_at(config.optim, step)) for step in steps]
        self.factors = torch.tensor(factors, device=DEVICE)
        self.steps_done = torch.zeros(1, dtype=torch.long, device=DEVICE)
        self.advance = self.take_step

    def take_step(self) -> None:
        """Take the next step. In place of its number, `step` gets the two factors that follow from that number."""
        self.step(self.factors.index_select(0, self.steps_done)[0], np.empty(1))
        self.steps_done += 1

    def record_step(self) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        self.take_step()
        graph.capture_end()
        self.advance = graph.replay

    def validate(self) -> float:
        config = self.config
        return self.evaluate(
            read_validation(config.data.path, config.data.seq_len, self.shape.vocab, config.eval.tokens)
        )

    def _upload(self, batch: np.ndarray) -> Iterator[MicroBatch]:
        ids = self.tokens[self.starts.index_select(0, self.steps_done)[0] + self.offsets]
        yield MicroBatch(ids[:, :-1], ids[:, 1:])


@mock.patch("rankwise.train.step.schedule", lambda optim, factors, steps: factors[0])
@mock.patch("rankwise.train.optim.muon.momentum_at", lambda optim, factors: factors[1])
@mock.patch("torch.distributed.get_rank", lambda: 0)
@mock.patch("torch.distributed.all_reduce", lambda tensor: None)
def train_together(configs: Sequence[Config]) -> list[float]:
    """Train up to AT_ONCE runs to their ends, and return their held-out losses."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it takes a second to plan each new shape
    gc.collect()  # an earlier graph must not be freed while a new one is recorded
    trainers = [ReplayedTrainer(config) for config in configs]
    runs = list(zip(trainers, make_streams()[: len(trainers)], strict=True))
    torch.get_device_module(DEVICE).synchronize()
    for trainer, stream in runs:
        with torch.cuda.stream(stream):
            trainer.take_step()
            if stream:
                trainer.record_step()
    longest = max(config.steps for config in configs)
    for turn in range(1, longest):
        for trainer, stream in runs:
            steps = trainer.config.steps - 1
            if turn * steps // (longest - 1) > (turn - 1) * steps // (longest - 1):  # so all runs end together
                with torch.cuda.stream(stream):
                    trainer.advance()
    torch.get_device_module(DEVICE).synchronize()
    assert all(trainer.steps_done.item() == trainer.config.steps for trainer in trainers)
    return [trainer.validate() for trainer in trainers]
