"""Calling the user's code, so that whatever goes wrong in it becomes one message."""

import inspect
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rankwise.core import user_code
from rankwise.core.console import log
from rankwise.errors import UserError, first_line, suggest
from rankwise.train.trial import places
from rankwise.train.trial.places import Mistake

MAX_ERROR_CHARACTERS = 400
GUARD_ADVICE = 'Put the part of the file that is a script under `if __name__ == "__main__":`.'


@contextmanager
def explaining(activity: str) -> Iterator[None]:
    """Turn any exception into a message. `activity` ends the sentence "This happened while rankwise ..."."""
    try:
        yield
    except (UserError, KeyboardInterrupt):
        raise
    except BaseException as error:
        log.debug(traceback.format_exc())
        fix = f"This happened while rankwise {activity}. {_advise(error)}"
        raise Mistake(places.of_error(error), summarise(error), fix) from error


def summarise(error: BaseException) -> str:
    """Describe an exception in one sentence."""
    if isinstance(error, SystemExit):
        return f"The code ends the program, with sys.exit({error.code!r:.{MAX_ERROR_CHARACTERS}})."
    text = error.msg if isinstance(error, SyntaxError) else first_line(error)
    text = text.partition(" Hint: ")[0]  # torch suggests what the trial has done already
    if not text:
        return f"{type(error).__name__}."
    return f"{type(error).__name__}: {text[:MAX_ERROR_CHARACTERS].rstrip('.')}."


def load(key: str, spec: str) -> Any:
    """Import the class or function that a setting names."""
    with explaining(f"imported {key}"):
        found = user_code.load(spec)
    if not callable(found):
        raise UserError(f"{key}={spec} is a {type(found).__name__}. It must be a class or a function.")
    return found


def check_signature(
    function: Any, positional: list[str], keywords: list[str], arguments: Mapping[str, Any], table: str | None = None
) -> None:
    """Refuse a function that does not take what rankwise passes, and the `arguments` from the settings in `table`."""
    try:
        signature = inspect.signature(getattr(function, "forward", function) if _is_instance(function) else function)
    except (TypeError, ValueError):  # it is not written in Python
        return
    place = places.of_definition(function)
    name = getattr(function, "__qualname__", type(function).__name__)
    passed = ", ".join([*positional, *(f"{keyword}=..." for keyword in keywords)])
    try:
        taken = signature.bind_partial(*positional, **dict.fromkeys(keywords)).arguments
    except TypeError as error:
        problem = f"rankwise calls {name}({passed}), but that does not fit its parameters: {error}."
        raise Mistake(place, problem, "Change them, or write a function with those parameters that calls it.") from None

    free = [each for each in signature.parameters if each not in taken]
    for argument in arguments:
        try:
            signature.bind_partial(*positional, **{argument: None})
        except TypeError:
            fix = suggest(argument, free) if free else "Leave that setting out."
            raise Mistake(place, f"{table}.{argument} is set, but {name} does not take it.", fix) from None
    try:
        signature.bind(*positional, **dict.fromkeys([*keywords, *arguments]))
    except TypeError as error:
        fix = "Give that parameter a default value"
        if table:
            fix += f", or set it with {table}.NAME=VALUE"
        raise Mistake(place, f"rankwise calls {name}({passed}), and that is not enough: {error}.", f"{fix}.") from None


def _is_instance(function: Any) -> bool:
    return not inspect.isclass(function) and not inspect.isroutine(function)


def _advise(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return GUARD_ADVICE
    if isinstance(error, ModuleNotFoundError):
        return "Install that package, or put the module beside the file."
    return "Correct it, and run the command again. With --verbose you see the whole traceback."
