"""Taking steps on a folder of chats inside a test's own ranks."""

import torch.distributed as dist

from rankwise.data.batches import Batches
from rankwise.data.chat_batches import ChatBatches
from rankwise.data.corpus import arrange_chats, open_corpus
from rankwise.model.measured import separates_chats
from tests.custom.models import VOCAB


def open_chats(config, facts):
    return arrange_chats(open_corpus(config.data), may_pack=separates_chats(facts)).train


def read_batch(trainer, data, step):
    config = trainer.config
    sizes = (config.data.seq_len, config.train.batch, trainer.layout.micro_batch, VOCAB)
    return ChatBatches(Batches(*sizes, dist.get_rank(), dist.get_world_size())).train(data, config.train.seed, step)


def chat_numbers(data, batch, seed, step):
    """Return the numbers of the chats in a global batch."""
    return [number for position in data.positions_of(step, batch) for number in data.row_at(position, seed).numbers]
