"""Finding the line of the user's code that a message is about. This needs no torch."""

import inspect
import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any

import rankwise
from rankwise.errors import UserError

MAX_QUOTED_CHARACTERS = 200
OUR_FOLDER = str(Path(rankwise.__file__).parent)
TRIAL_FILE = str(Path(__file__).with_name("measure.py"))
PYTHON_FOLDER = sysconfig.get_path("stdlib")
PACKAGE_FOLDERS = ("site-packages", "dist-packages")
STACK_LINE = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+),? in ')
ENGINES = ("torch", "transformers", "numpy")


@dataclass(frozen=True)
class Place:
    """A line in a file."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Mistake(UserError):
    """Something wrong in the user's code, which one of the trial's checks has found."""

    def __init__(self, place: Place | None, problem: str, fix: str) -> None:
        super().__init__(describe(place, problem, fix))


def describe(place: Place | None, problem: str, fix: str) -> str:
    """Write a message that names a line and quotes it."""
    if place is None:
        return f"{problem} {fix}"
    linecache.checkcache(place.file)
    source = linecache.getline(place.file, place.line).strip()[:MAX_QUOTED_CHARACTERS]
    if not source:
        return f"{place}: {problem} {fix}"
    return f"{place}: {problem}\n    {source}\n{fix}"


def choose(places: Iterable[Place]) -> Place | None:
    """Return the first place in the user's own files, or else the first in a package such as the one with the model."""
    places = list(places)
    for wanted in ("own", "package"):
        for place in places:
            if _kind_of(place.file) == wanted:
                return place
    return None


def of_error(error: BaseException) -> Place | None:
    """Return the innermost line of the user's code that an exception has passed."""
    frames = [Place(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        frames.append(Place(error.filename, error.lineno))
    return choose(reversed(frames))


def of_caller() -> Place | None:
    """Return the innermost line of the user's code that is running now, below the trial."""
    frames = traceback.walk_stack(inspect.currentframe())
    return choose(below_trial(Place(frame.f_code.co_filename, line) for frame, line in frames))


def below_trial(stack: Iterable[Place]) -> Iterable[Place]:
    """Cut off the part of a stack that has started the trial. The stack starts with its innermost line."""
    return takewhile(lambda place: place.file != TRIAL_FILE, stack)


def of_definition(thing: Any) -> Place | None:
    """Return the line that defines a function, the constructor of a class, or the method that a call runs."""
    code = _code_of(thing)
    if code is None:
        return None
    line = code.co_firstlineno
    while linecache.getline(code.co_filename, line).lstrip().startswith("@"):  # a decorator
        line += 1
    return choose([Place(code.co_filename, line)])


def in_stack(text: str) -> list[Place]:
    """Return the lines in a stack that Python has printed."""
    return [Place(match["file"], int(match["line"])) for match in STACK_LINE.finditer(text)]


def of_return(function: Any, call: Callable[[], object]) -> Place | None:
    """Repeat a call, and return the line at which `function` has returned in it."""
    code = _code_of(function)
    returns = []

    def watch(frame: FrameType, event: str, _: object) -> None:
        if event == "return" and frame.f_code is code:
            returns.append(Place(frame.f_code.co_filename, frame.f_lineno))

    earlier = sys.getprofile()
    sys.setprofile(watch)
    try:
        call()
    finally:
        sys.setprofile(earlier)
    return choose(reversed(returns))


def _code_of(thing: Any) -> Any:
    thing = getattr(thing, "func", thing)  # functools.partial
    if inspect.isclass(thing):
        thing = thing.__init__
    elif not inspect.isroutine(thing):
        thing = getattr(thing, "forward", type(thing).__call__)
    return getattr(inspect.unwrap(thing), "__code__", None)


@cache
def _kind_of(file: str) -> str:
    """Tell whether a file is the user's "own", part of an installed "package", or of the "system" that runs both."""
    if file.startswith(("<", OUR_FOLDER + "/")):
        return "system"
    parts = Path(file).parts
    for index, folder in enumerate(parts[:-1]):
        if folder in PACKAGE_FOLDERS:
            return "system" if parts[index + 1] in ENGINES else "package"
    return "system" if file.startswith(PYTHON_FOLDER + "/") else "own"
