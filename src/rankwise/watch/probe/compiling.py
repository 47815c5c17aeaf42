"""Recognising from its stacks that a process is compiling. Compiling can take very long, and is not a hang."""

from __future__ import annotations

import re
import traceback
from types import FrameType
from typing import Iterable

COMPILER_FILE = re.compile(
    r"/torch/_dynamo/convert_frame\.py"
    r"|/torch/_inductor/(compile_fx|async_compile|codecache|select_algorithm)\.py"
    r"|/torch/utils/(cpp_extension|file_baton)\.py"
    r"|/triton/(compiler|runtime/(autotuner|build))"
)
AUTOTUNING_FUNCTIONS = {"autotune_to_one_config", "precompile"}
FILES_THAT_WAIT_FOR_A_THREAD = ("/torch/autograd/graph.py", "/torch/autograd/__init__.py", "/threading.py")


def is_compiler(file: str, function: str) -> bool:
    """Tell whether a frame belongs to one of the compilers that torch uses."""
    return bool(COMPILER_FILE.search(file)) or function in AUTOTUNING_FUNCTIONS


def list_frames(innermost: FrameType) -> list[tuple[FrameType, int]]:
    """Return the frames of a thread with their line numbers, outermost first."""
    return list(traceback.walk_stack(innermost))[::-1]


def find_awaited_compiler(main: FrameType, threads: Iterable[FrameType]) -> list[tuple[FrameType, int]]:
    """Return the frames of a thread that is compiling, if the main thread is waiting for another thread.

    On a GPU, autograd runs the backward pass in a separate thread, and compiles it there.
    """
    if not main.f_code.co_filename.endswith(FILES_THAT_WAIT_FOR_A_THREAD):
        return []
    for innermost in threads:
        frames = list_frames(innermost)
        if any(is_compiler(frame.f_code.co_filename, frame.f_code.co_name) for frame, _ in frames):
            return frames
    return []
