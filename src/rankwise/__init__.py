"""Pretrain language models without losing a run. The public Python interface is `rankwise.api`."""

__version__ = "0.2.0"
