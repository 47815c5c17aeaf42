"""Reads a recipe and `section.key=value` overrides, and checks them to make a `Config`."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from rankwise.config import Config
from rankwise.core.files import read_toml
from rankwise.core.validation import describe_problem
from rankwise.errors import UserError, ignore, suggest

RECIPES_FOLDER = Path(__file__).parent / "recipes"
DEFAULT_RECIPE = "tiny"
MAX_RECIPE_BYTES = 2**20
KEYS = tuple(Config().flat())
# A run has only one length, so an override of one of these keys removes the other key from the recipe.
OTHER_LENGTH_KEY = {"train.steps": "train.tokens", "train.tokens": "train.steps"}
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
    overrides = overrides or {}
    if overrides.get("model.init_from"):  # that model brings its own shape
        settings = {key: value for key, value in settings.items() if not key.startswith("model.")}
    for key, other_key in OTHER_LENGTH_KEY.items():
        if overrides.get(key) is not None:
            settings.pop(other_key, None)
    return validate(settings | dict(overrides))


def validate(settings: Mapping[str, Any]) -> Config:
    """Build a Config from dotted keys, or report everything that is wrong with them at once."""
    problems = [f"Unknown setting {key}. {_suggest_key(key)}" for key in settings if key not in KEYS]
    try:
        config = Config.model_validate(_group_by_section(settings))
    except ValidationError as error:
        problems += _describe_errors(error, settings)
    if problems:
        raise UserError("\n".join(problems))
    return config


def to_toml(config: Config) -> str:
    """Format the settings as a recipe."""
    return tomli_w.dumps(config.model_dump(exclude_none=True))


def _parse_value(key: str, text: str) -> Any:
    """Parse "none" and lists.

    Any other value stays text until the type of its key reads it, so that a folder may be called 2024 or true.
    """
    if text.lower() == "none":
        return None
    if key in ("data.path", "data.val") and text.startswith("["):
        with ignore(tomllib.TOMLDecodeError):  # then it is a glob pattern, not a list
            return tomllib.loads(f"paths = {text}")["paths"]
    if key == "data.weights" and text:
        return [number.strip() for number in text.strip("[]").split(",")]
    return text


def _group_by_section(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Turn dotted keys into nested dicts. Leave out unknown keys, and keys whose value is None."""
    sections: dict[str, dict[str, Any]] = {}
    for key in KEYS:
        value = settings.get(key)
        if value is not None:
            section, name = key.split(".")
            sections.setdefault(section, {})[name] = _to_storable(key, value)
    return sections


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
    settings: dict[str, Any] = {}
    for section, table in tables.items():
        if not isinstance(table, dict):  # a key outside any section, which `validate` reports if it is unknown
            settings[section] = table
            continue
        for name, value in table.items():
            settings[f"{section}.{name}"] = value
    return settings


def _suggest_key(key: str) -> str:
    """Return a sentence that offers the known key which was probably meant."""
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
