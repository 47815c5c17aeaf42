"""Saying where a rank is in the user's source code: at which line, in or after which loop, and under which `if`."""

import ast
import linecache
import re
import warnings
from functools import lru_cache
from typing import NamedTuple

from rankwise.core.console import log
from rankwise.watch.probe.compiling import is_compiler
from rankwise.watch.ranks import Frame, Stack

INSTALLED_FILE = re.compile(r"^<|/lib(64)?/python3[.\d]*t?/|/(site|dist)-packages/|/bin/[\w-]+$")
FRAMEWORK_FILE = re.compile(
    r"^<|/python3[.\d]*t?/(?!site-|dist-)|/(torch|tqdm|\w*lightning\w*|accelerate|deepspeed|transformers)/"
)
CONDITION_ON_RANK = re.compile(r"rank|master|main_proc|is_main|global_zero|leader|primary", re.IGNORECASE)
MAX_SOURCE_CHARACTERS = 160


class _RankBranch(NamedTuple):
    """One branch of an `if` statement that tests the rank."""

    file: str
    line: int  # of the `if`
    is_else: bool


def user_frames(stack: Stack) -> Stack:
    """Return the frames in the user's own files.

    An installed program has none. For that, return the frames outside Python, torch and the training libraries.
    """
    own = [frame for frame in stack if not INSTALLED_FILE.search(frame.file)]
    if own:
        return own
    return [frame for frame in stack if not FRAMEWORK_FILE.search(frame.file)]


def format_location(stack: Stack) -> str:
    """Return the user's innermost line, as in "train.py:51 in main"."""
    if not stack:
        return "the end of its program"
    frame = _innermost_user_frame(stack)
    return f"{frame.file}:{frame.line} in {frame.function}"


def describe(stack: Stack) -> str:
    """Return the user's innermost line with its source code, and the library function that is running inside it."""
    text = format_location(stack)
    if not stack:
        return text
    frame = _innermost_user_frame(stack)
    source = linecache.getline(frame.file, frame.line).strip()
    if source:
        text += f": {source[:MAX_SOURCE_CHARACTERS]}"
    innermost = stack[-1]
    if innermost != frame:
        short_path = innermost.file.rpartition("-packages/")[2]
        text += f" (within {innermost.function} in {short_path})"
    return text


def is_compiling(stack: Stack) -> bool:
    """Tell whether the stack is inside a compiler."""
    return any(is_compiler(frame.file, frame.function) for frame in stack)


def is_importing(stack: Stack) -> bool:
    """Tell whether the stack is importing an installed package."""
    if not any("importlib" in frame.file for frame in stack):
        return False
    return bool(INSTALLED_FILE.search(stack[-1].file))


def is_in_loop(stack: Stack) -> bool:
    """Tell whether any of the user's frames is inside a loop."""
    return any(_enclosing_loops(frame) for frame in user_frames(stack))


def is_under_rank_condition(stack: Stack, other: Stack) -> bool:
    """Tell whether the stack is in a branch such as `if rank == 0`, and the other stack is not in that branch."""
    if _find_rank_branches(stack) - _find_rank_branches(other):
        return True
    return any("rank_zero" in frame.file for frame in stack)  # Lightning's decorator


def is_extra_call(stack: Stack, other: Stack) -> bool:
    """Tell whether the user's code made this call, while the other stack is in autograd's or a framework's routine."""
    if is_in_backward_pass(stack):
        return False
    if is_in_backward_pass(other):
        return True
    # A framework has called back into the user's code, as it does for a hook.
    frames = user_frames(stack)
    other_frames = user_frames(other)
    return len(frames) > len(other_frames) and frames[: len(other_frames)] == other_frames


def has_left_loop(ahead: Stack, behind: Stack, *, for_good: bool = False) -> bool:
    """Tell whether `ahead` is past a loop that `behind` is still in.

    With `for_good`, it must not be in an outer loop either, which could bring it back.
    """
    ahead = user_frames(ahead)
    behind = user_frames(behind)
    depth = _find_first_difference(ahead, behind)
    if depth is None:
        return False
    ahead_frame = ahead[depth]
    behind_frame = behind[depth]
    is_same_function = ahead_frame.file == behind_frame.file and ahead_frame.function == behind_frame.function
    if not is_same_function or ahead_frame.line < behind_frame.line:
        return False

    ahead_loops = _enclosing_loops(ahead_frame)
    behind_loops = _enclosing_loops(behind_frame)
    if for_good and (is_in_loop(ahead[:depth]) or ahead_loops & behind_loops):
        return False
    return bool(behind_loops - ahead_loops) or is_in_loop(behind[depth + 1 :])


def _find_first_difference(stack: Stack, other: Stack) -> int | None:
    """Return the depth of the first frame that differs, or None if one stack is the start of the other."""
    for depth, (frame, other_frame) in enumerate(zip(stack, other, strict=False)):
        if frame != other_frame:
            return depth
    return None


def _innermost_user_frame(stack: Stack) -> Frame:
    frames = user_frames(stack) or stack
    return frames[-1]


def is_in_backward_pass(stack: Stack) -> bool:
    """Tell whether a rank computes gradients. A forward pass enters torch.autograd too, for each custom function."""
    calls = [frame.function for frame in stack if "/torch/autograd/" in frame.file]
    return any(call in ("backward", "grad", "_engine_run_backward") for call in calls)


def _enclosing_loops(frame: Frame) -> set[int]:
    """Return the first lines of the loops around the frame's line."""
    return {node.lineno for node in _enclosing_statements(frame) if isinstance(node, ast.For | ast.While)}


def _find_rank_branches(stack: Stack) -> set[_RankBranch]:
    branches = set()
    for frame in user_frames(stack):
        for node in _enclosing_statements(frame):
            if isinstance(node, ast.If) and CONDITION_ON_RANK.search(ast.unparse(node.test)):
                is_else = bool(node.orelse) and frame.line >= node.orelse[0].lineno
                branches.add(_RankBranch(frame.file, node.lineno, is_else))
    return branches


def _enclosing_statements(frame: Frame) -> list[ast.stmt]:
    """Return the statements that contain the frame's line, inside its function."""
    enclosing = [node for node in _parse_statements(frame.file) if node.lineno <= frame.line <= (node.end_lineno or 0)]
    function_line = max((node.lineno for node in enclosing if isinstance(node, ast.FunctionDef)), default=0)
    return [node for node in enclosing if node.lineno > function_line]


@lru_cache(64)
def _parse_statements(file: str) -> list[ast.stmt]:
    """Return all the statements of a file, at any depth."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError) as error:  # it is for a newer Python, or has been edited since
        log.debug("Could not parse %s: %s", file, error)
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
