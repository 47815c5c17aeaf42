"""rankwise with NaN planted in rank 1, for torchrun: faulty.py GRADIENT_STEP WEIGHT_STEP WORDS..."""

import os
import sys

import torch

from rankwise.cli import main
from rankwise.train.step import Trainer

in_gradient, in_weight, *words = sys.argv[1:]
healthy_step = Trainer.step


def step(trainer, number, batch):
    if str(number) not in (in_gradient, in_weight) or os.environ["RANK"] != "1":
        return healthy_step(trainer, number, batch)
    if str(number) == in_gradient:
        hook = trainer.model.module.layers[0].register_forward_hook(lambda _, __, output: output * torch.nan)
        result = healthy_step(trainer, number, batch)
        hook.remove()
    else:
        result = healthy_step(trainer, number, batch)
        trainer.weights()["embed_tokens.weight"].local[-2] = torch.nan  # a byte that the text does not have
    return result


Trainer.step = step
sys.exit(main(words))
