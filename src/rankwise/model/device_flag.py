"""Parsing --device. This module does not import torch, so a mistyped flag is reported at once."""

import re
from typing import NamedTuple

from rankwise.errors import UserError

DEVICE = re.compile(r"auto|cpu|cuda(:[0-9]{1,4})?")


class DeviceChoice(NamedTuple):
    kind: str  # "auto", "cpu" or "cuda"
    gpu: int | None = None  # the N of cuda:N


def parse_device(name: str | None) -> DeviceChoice:
    """Split a --device into its kind and its GPU number. None means "auto"."""
    name = name or "auto"
    if not DEVICE.fullmatch(name):
        raise UserError(f"--device {name} is not a device. Give auto, cpu, cuda, or one GPU as in cuda:1.")
    kind, _, gpu = name.partition(":")
    if gpu:
        return DeviceChoice(kind, int(gpu))
    return DeviceChoice(kind)
