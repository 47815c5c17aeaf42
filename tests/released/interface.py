"""The public interface, as one line for each thing that a user's program may rely on."""

import argparse
import dataclasses
import inspect

from rankwise import api
from rankwise.cli import make_parsers
from rankwise.recipe import KEYS, packaged_recipes
from rankwise.slurm.site import Site, packaged_sites


def describe():
    yield from _module("api", api)
    for name, parser in make_parsers()[1].items():
        yield from _command(f"rankwise {name}", parser)
    kinds = {"setting": KEYS, "recipe": packaged_recipes(), "site": packaged_sites(), "site key": Site.model_fields}
    yield from (f"{kind} {name}" for kind, names in kinds.items() for name in names)


def _module(prefix, module):
    for name in module.__all__:
        thing, name = getattr(module, name), f"{prefix}.{name}"
        if inspect.ismodule(thing):
            yield from _module(name, thing)
        elif inspect.isfunction(thing):
            yield from _function(name, thing)
        elif dataclasses.is_dataclass(thing):
            yield from _function(name, thing)
            yield from (f"{name}.{member}" for member in vars(thing) if not member.startswith("_"))
        else:
            yield from (f"{name}.{member}" for member in getattr(thing, "_fields", ()))
            yield name


def _function(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        argument = f"{'*' if each.kind is each.KEYWORD_ONLY else place}, {each.name}"
        yield f"{name}({argument})"  # a call that gives it still works after it has gained a default
        if each.default is not each.empty:
            yield f"{name}({argument}={each.default!r})"


def _command(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from _command(f"{name} {word}", inner)
        elif not isinstance(action, argparse._HelpAction):
            for flag in action.option_strings or [action.dest.upper()]:
                yield from (f"{name} {flag} {choice}".rstrip() for choice in action.choices or [""])
