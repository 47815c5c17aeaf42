"""Telling from a process's threads that it compiles, which may take long and is no hang."""

from __future__ import annotations

import re
import traceback
from types import FrameType
from typing import Iterable

COMPILER = re.compile(
    r"/torch/(_dynamo/convert_frame|_inductor/(compile_fx|async_compile|codecache|select_algorithm)|utils/cpp_extension"
    r"|utils/file_baton)\.py|/triton/(compiler|runtime/(autotuner|build))"
)
AUTOTUNING = {"autotune_to_one_config", "precompile"}
WAITS_FOR_THREAD = ("/torch/autograd/graph.py", "/torch/autograd/__init__.py", "/threading.py")


def is_compiler(file: str, function: str) -> bool:
    return bool(COMPILER.search(file)) or function in AUTOTUNING


def awaited_compiler(main: FrameType, threads: Iterable[FrameType]) -> list[tuple[FrameType, int]]:
    """Return the frames, outermost first, of a thread that compiles while the main thread waits for another.

    On a GPU, autograd runs the backward pass in a thread of its own, and compiles it there.
    """
    if not main.f_code.co_filename.endswith(WAITS_FOR_THREAD):
        return []
    for innermost in threads:
        frames = list(traceback.walk_stack(innermost))[::-1]
        if any(is_compiler(frame.f_code.co_filename, frame.f_code.co_name) for frame, _ in frames):
            return frames
    return []
