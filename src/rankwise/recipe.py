"""Reads a recipe and `section.key=value` overrides, and checks them to make a `Config`."""

import ast
import math
import re
import tomllib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from rankwise.config import GENERAL_MODEL_KEYS, LENGTH_NAMES, Config, InitConfig, flatten
from rankwise.core.console import log
from rankwise.core.files import is_deeper, read_toml
from rankwise.core.user_code import NONE
from rankwise.core.validation import describe_problem
from rankwise.errors import UserError, ignore, suggest

RECIPES_FOLDER = Path(__file__).parent / "recipes"
DEFAULT_RECIPE = "tiny"
MAX_RECIPE_BYTES = 2**20
KEYS = tuple(Config().flat())
ARGUMENT_PREFIXES = ("model.args.", "optim.args.")  # any name may follow
MAX_SETTING_DEPTH = 50  # so that the files that store a setting can be read again
MAX_ARGUMENT_LENGTH = 10_000
MODEL_SOURCES = ("model.code", "model.hf_config")
MODEL_SECTIONS = ("model.", "init.")
# These apply only to the built-in decoder.
SHAPE_KEYS = [
    key for key in KEYS if key.startswith(MODEL_SECTIONS) and key.removeprefix("model.") not in GENERAL_MODEL_KEYS
]
BUILTIN_OPTIMIZER_KEYS = [
    *(f"optim.{name}" for name in ("name", "embedding_lr_scale", "matrix_lr_scale", "weight_decay", "beta1", "beta2")),
    *(key for key in KEYS if key.startswith("optim.muon_")),
]
# plan/auto.py derives these from model.size, unless they are given.
DERIVED_KEYS = [
    *(f"model.{name}" for name in ("layers", "width", "heads", "hidden", "tie_embeddings")),
    *(key for key in KEYS if key.startswith("init.")),
    *("train.steps", "train.batch", "optim.lr", "optim.embedding_lr_scale", "optim.matrix_lr_scale", "optim.warmup"),
    *("optim.muon_lr", "optim.muon_weight_decay", "optim.muon_momentum_warmup", "checkpoint.every", "eval.every"),
]
# A run has only one length, so an override of one of these keys removes the others from the recipe.
LENGTH_KEYS = [f"train.{name}" for name in LENGTH_NAMES]
# NUL, and the surrogates that Python uses for the bytes of a file name that is not UTF-8.
NOT_STORABLE_IN_TOML = re.compile(r"[\0\ud800-\udfff]")


def packaged_recipes() -> list[str]:
    """List the names of the recipes that come with rankwise."""
    return sorted(path.stem for path in RECIPES_FOLDER.glob("*.toml"))


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    """Parse command-line words of the form section.key=value."""
    overrides: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise UserError(f"{word!r} is not a setting. Write section.key=value, without spaces, as in optim.lr=3e-4.")
        overrides[key] = _parse_value(key, text)
    return overrides


def load_config(recipe: str | Path = DEFAULT_RECIPE, overrides: Mapping[str, Any] | None = None) -> Config:
    """Read a recipe and apply the overrides. An override of None returns a key to its default."""
    settings = _read_recipe(_find_recipe(recipe))
    overrides = flatten(overrides or {})
    replaced = _list_replaced_keys(settings, overrides)
    config = validate({key: value for key, value in settings.items() if key not in replaced} | overrides)
    _check_size(config, settings, overrides)
    _warn_of_unused_overrides(config, overrides)
    return config


def validate(settings: Mapping[str, Any]) -> Config:
    """Build a Config from dotted keys, or report everything that is wrong with them at once."""
    problems = [f"Unknown setting {key}. {_suggest_key(key)}" for key in settings if not is_known_key(key)]
    try:
        config = Config.model_validate(_group_by_section(settings))
    except ValidationError as error:
        problems += _describe_errors(error, settings)
    if problems:
        raise UserError("\n".join(problems))
    _refuse_conflicts(config)
    return config


def is_known_key(key: str) -> bool:
    """Tell whether a dotted key names a setting."""
    if key.startswith(ARGUMENT_PREFIXES):
        return all(name.isidentifier() for name in key.split("."))
    return key in KEYS


def to_toml(config: Config) -> str:
    """Format the settings as a recipe."""
    return tomli_w.dumps(_group_by_section(config.flat()))


def _list_replaced_keys(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> list[str]:
    """List the recipe's keys that no longer apply, because an override chooses another model, optimizer or length."""
    replaced = []
    if any(overrides.get(key) is not None for key in LENGTH_KEYS):
        replaced += LENGTH_KEYS
    if "optim.code" in overrides and not overrides["optim.code"]:
        replaced += [key for key in settings if key.startswith("optim.args.")]

    merged = {**settings, **overrides}
    recipe_source = _find_model_source(settings)
    wanted_source = _find_model_source(overrides) or _find_model_source(merged)
    brings_own_shape = overrides.get("model.init_from") and recipe_source is None
    if brings_own_shape or wanted_source != recipe_source:
        replaced += [key for key in settings if key.startswith(MODEL_SECTIONS)]
    return replaced


def _find_model_source(settings: Mapping[str, Any]) -> str | None:
    """Return the key that chooses the model, or None for the built-in decoder."""
    for key in MODEL_SOURCES:
        if settings.get(key):
            return key
    return None


def _refuse_conflicts(config: Config) -> None:
    """Refuse settings that contradict each other, or that would have no effect."""
    model = config.model
    if model.code and model.hf_config:
        raise UserError("model.code and model.hf_config each choose the model. Keep one of them.")
    shape_names = sorted(model.model_fields_set.difference(GENERAL_MODEL_KEYS))
    if shape_names and not model.is_builtin:
        source = "model.code" if model.code else "model.hf_config"
        raise UserError(
            f"model.{shape_names[0]} changes only the built-in decoder, but {source} chooses another model. "
            "Leave it out, and give that model's own arguments as model.args.NAME=VALUE."
        )
    changed_init = [name for name, default in InitConfig() if getattr(config.init, name) != default]
    if changed_init and (model.init_from or not model.is_builtin):
        raise UserError(
            f"init.{changed_init[0]} sets the first weights of the built-in decoder, but this run takes its weights "
            f"from {model.init_from or model.code or model.hf_config}. Leave that key out."
        )
    if model.args and model.is_builtin and not model.init_from:
        raise UserError(
            f"model.args.{min(model.args)} is given, but the built-in decoder takes no arguments. "
            "Set model.code or model.hf_config, or use the decoder's own keys, such as model.width."
        )
    if config.optim.args and not config.optim.code:
        raise UserError(
            f"optim.args.{min(config.optim.args)} is given, but only an optimizer in optim.code takes arguments. "
            "Set optim.code, as in optim.code=torch.optim:SGD, or leave the argument out."
        )
    for key, reserved in (("model.args", {"vocab", "seq_len"}), ("optim.args", {"lr"})):
        _refuse_reserved_arguments(config, key, reserved)
    if config.lora.rank and not model.init_from:
        raise UserError("lora.rank freezes the model, so it needs a trained one. Set model.init_from.")
    if not config.lora.rank and (config.lora.alpha or config.lora.targets):
        raise UserError("lora.alpha and lora.targets do nothing without lora.rank. Set it, as in lora.rank=16.")
    if config.optim.z_loss and config.train.loss:
        raise UserError(
            f"optim.z_loss={config.optim.z_loss} is part of the built-in loss, which train.loss replaces. "
            "Set optim.z_loss=0, and add that term to your own loss if you want it."
        )


def _check_size(config: Config, recipe: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    """Refuse a model.size that would decide nothing, and a recipe that needs one if the run has none."""
    model = config.model
    size = overrides.get("model.size")
    needs_size = "model.size" in recipe and "model.width" not in recipe
    other_model = model.init_from or model.code or model.hf_config
    if other_model and (size or needs_size):
        raise UserError(
            f"The recipe auto and model.size make a new built-in decoder, but {other_model} brings its own shape. "
            "Use another recipe, such as sft for a trained model or tiny for a new one, and leave model.size out."
        )
    if needs_size and model.size is None:
        raise UserError("This recipe derives its settings from model.size. Give one, as in model.size=135M.")
    if size and "model.width" in recipe and model.size != recipe.get("model.size"):
        raise UserError(
            f"model.size={size} would change nothing, because the recipe or the run already has a shape "
            f"(model.width={recipe['model.width']}). Start a new run with: rankwise train auto model.size={size}"
        )


def _refuse_reserved_arguments(config: Config, table: str, names: set[str]) -> None:
    """Refuse an argument that rankwise itself passes, from the setting of the same name."""
    settings = config.flat()
    for name in names:
        if f"{table}.{name}" in settings:
            raise UserError(f"rankwise sets {table}.{name} itself. {_suggest_key(name)}")


def _warn_of_unused_overrides(config: Config, overrides: Mapping[str, Any]) -> None:
    """Point out overrides for the built-in optimizers if the run uses another one. Every recipe has such keys."""
    unused = [key for key in BUILTIN_OPTIMIZER_KEYS if overrides.get(key) is not None]
    if unused and config.optim.code:
        _warn_once(
            f"{config.optim.label} does not use {', '.join(unused)}, which only the built-in optimizers read. "
            "Give its own arguments as optim.args.NAME=VALUE."
        )


@cache
def _warn_once(message: str) -> None:
    """Show a warning only the first time. A sweep reads its settings once for each trial."""
    log.warning(message)


def _parse_value(key: str, text: str) -> Any:
    """Parse "none" and lists.

    Any other value stays text until the type of its key reads it, so that a folder may be called 2024 or true.
    """
    if text.lower() == "none":
        return None
    if key.startswith(ARGUMENT_PREFIXES) or f"{key}." in ARGUMENT_PREFIXES:
        return _parse_argument(key, text)
    if key in ("data.path", "data.val") and text.startswith("["):
        with ignore(tomllib.TOMLDecodeError, RecursionError):  # then it is a glob pattern, not a list
            return tomllib.loads(f"paths = {text}")["paths"]
    if key == "data.weights" and text:
        return [number.strip() for number in text.strip("[]").split(",")]
    return text


def _parse_argument(key: str, text: str) -> Any:
    """Read a free-form value as TOML or Python writes it: a number, true, a list or a table. All else is text."""
    if len(text) > MAX_ARGUMENT_LENGTH:
        raise UserError(f"{key} has {len(text):,} characters, and the limit is {MAX_ARGUMENT_LENGTH:,}. Shorten it.")
    with ignore(tomllib.TOMLDecodeError, RecursionError):
        value = tomllib.loads(f"value = {text}")["value"]
        if isinstance(value, bool | int | float | str | list | dict):  # a date stays text
            return value
    with ignore(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    return text


def _group_by_section(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Turn dotted keys into nested dicts. Leave out unknown keys, and settings whose value is None."""
    for key, value in settings.items():
        if is_deeper(value, MAX_SETTING_DEPTH - key.count(".")):
            raise UserError(f"{key:.100} is nested more than {MAX_SETTING_DEPTH} levels deep. Give a simpler value.")
    sections: dict[str, dict[str, Any]] = {}
    for key in KEYS:
        value = settings.get(key)
        if value is not None:
            section, name = key.split(".")
            sections.setdefault(section, {})[name] = _to_storable(key, value)
    for key in sorted(settings):
        if key.startswith(ARGUMENT_PREFIXES):
            _put_argument(sections, key, _to_storable_argument(key, settings[key]))
    return sections


def _put_argument(tables: dict[str, Any], key: str, value: Any) -> None:
    """Store a value in the nested tables that its dotted key names."""
    *parents, name = key.split(".")
    for parent in parents:
        tables = tables.setdefault(parent, {})
        if not isinstance(tables, dict):
            raise UserError(f"{key} is given, but {parent} is also given as a single value. Keep one of them.")
    tables[name] = value


def _to_storable_argument(key: str, value: Any) -> Any:
    """Convert a free-form value to one that both TOML and JSON can hold, or refuse it."""
    if value is None:
        return NONE
    if isinstance(value, list | tuple):
        return [_to_storable_argument(key, item) for item in value]
    if isinstance(value, dict) and all(isinstance(name, str) for name in value):
        return {name: _to_storable_argument(key, item) for name, item in value.items()}
    if isinstance(value, str | Path):
        return _to_storable(key, value)
    if isinstance(value, int) and abs(value) < 2**63:
        return value
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    raise UserError(
        f"{key}={value!s:.200} cannot be saved with the run. Give a finite number, true, false, a text or a list."
    )


def _to_storable(key: str, value: Any) -> Any:
    """Convert paths to text and tuples to lists, and refuse text that config.toml could not hold."""
    if isinstance(value, list | tuple):
        return [_to_storable(key, item) for item in value]
    if isinstance(value, Path):
        value = str(value)
    if isinstance(value, str) and NOT_STORABLE_IN_TOML.search(value):
        raise UserError(f"{key}={value!r} is not valid text, so it cannot be saved in config.toml. Use another name.")
    return value


def _find_recipe(recipe: str | Path) -> Path:
    if Path(recipe).is_file():
        return Path(recipe)
    if str(recipe) in packaged_recipes():
        return RECIPES_FOLDER / f"{recipe}.toml"
    raise UserError(f"{recipe} is neither a file nor a packaged recipe. {suggest(str(recipe), packaged_recipes())}")


def _read_recipe(path: Path) -> dict[str, Any]:
    """Return a recipe's settings by dotted key."""
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise UserError(f"{path} is over 1 MiB, which is too large for a recipe. If it is data, give data.path=FOLDER.")
    try:
        tables = read_toml(path)
    except ValueError as error:
        raise UserError(f'{path} is not valid TOML: {error}. A recipe has [section] and key = "value" lines.') from None
    if not tables:
        raise UserError(f"{path} has no settings in it. Check the file, or name a packaged recipe.")
    return flatten(tables)


def _suggest_key(key: str) -> str:
    """Return a sentence that offers the known key which was probably meant."""
    if f"{key}.".startswith(ARGUMENT_PREFIXES):
        return "Write each argument by its name in Python, as in model.args.dropout=0.1."
    section, _, name = key.rpartition(".")
    same_name = [known for known in KEYS if known.endswith(f".{name}")]
    if same_name:
        return f"Did you mean {' or '.join(same_name)}?"
    same_section = [known for known in KEYS if known.startswith(f"{section}.")]
    return suggest(key, same_section or KEYS)


def _describe_errors(error: ValidationError, settings: Mapping[str, Any]) -> list[str]:
    """Write one sentence for each key or section that pydantic refused."""
    reasons_by_key: dict[str, list[str]] = {}  # a key with two possible types fails twice
    for problem in error.errors():
        key = ".".join(str(part) for part in problem["loc"][:2])
        reasons_by_key.setdefault(key, []).append(describe_problem(problem))

    sentences = []
    for key, reasons in reasons_by_key.items():
        reason = ", or it ".join(reasons)
        if key in settings:
            sentences.append(f"{key}={settings[key]!s:.200}: it {reason}.")
        else:
            sentences.append(f"[{key}] {reason}.")
    return sentences
