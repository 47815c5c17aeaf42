"""From a recipe and `section.key=value` overrides to a checked `Config`."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from rankwise.config import Config
from rankwise.core.files import read_toml
from rankwise.errors import UserError, ignore, suggest

PACKAGED = Path(__file__).parent / "recipes"
DEFAULT_RECIPE = "tiny"
MAX_RECIPE_BYTES = 2**20
KEYS = tuple(Config().flat())
OTHER_LENGTH = {"train.steps": "train.tokens", "train.tokens": "train.steps"}


def packaged_recipes() -> list[str]:
    return sorted(path.stem for path in PACKAGED.glob("*.toml"))


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    """Values stay text until their key's type reads them, so that a folder may be called 2024 or true."""
    overrides: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise UserError(f"{word!r} is not a setting. Write section.key=value, without spaces, as in optim.lr=3e-4.")
        overrides[key] = None if text.lower() == "none" else text
        if key in ("data.path", "data.val") and text.startswith("["):
            with ignore(tomllib.TOMLDecodeError):  # otherwise a glob
                overrides[key] = tomllib.loads(f"paths = {text}")["paths"]
        if key == "data.weights" and overrides[key]:
            overrides[key] = [number.strip() for number in text.strip("[]").split(",")]
    return overrides


def load_config(recipe: str | Path = DEFAULT_RECIPE, overrides: Mapping[str, Any] | None = None) -> Config:
    """An override of None returns a key to its default."""
    settings = _read(_find(recipe))
    overrides = overrides or {}
    if overrides.get("model.init_from"):  # that model brings its own shape
        settings = {key: value for key, value in settings.items() if not key.startswith("model.")}
    for key, other in OTHER_LENGTH.items():
        if overrides.get(key) is not None:
            settings.pop(other, None)
    return validate(settings | dict(overrides))


def validate(settings: Mapping[str, Any]) -> Config:
    """Build a Config from dotted keys, or report everything that is wrong with them at once."""
    problems = [f"Unknown setting {key}. {_nearest_key(key)}" for key in settings if key not in KEYS]
    sections: dict[str, dict[str, Any]] = {}
    for key in KEYS:
        if (value := settings.get(key)) is not None:
            section, name = key.split(".")
            sections.setdefault(section, {})[name] = _plain(key, value)
    try:
        config = Config.model_validate(sections)
    except ValidationError as error:
        problems += _describe(error, settings)
    if problems:
        raise UserError("\n".join(problems))
    return config


def to_toml(config: Config) -> str:
    return tomli_w.dumps(config.model_dump(exclude_none=True))


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(key, item) for item in value]
    value = str(value) if isinstance(value, Path) else value
    if isinstance(value, str) and any("\ud800" <= char <= "\udfff" or char == "\0" for char in value):
        raise UserError(f"{key}={value!r} is not valid text, so config.toml could not hold it. Rename it.")
    return value


def _find(recipe: str | Path) -> Path:
    if Path(recipe).is_file():
        return Path(recipe)
    if str(recipe) in packaged_recipes():
        return PACKAGED / f"{recipe}.toml"
    raise UserError(f"{recipe} is neither a file nor a packaged recipe. {suggest(str(recipe), packaged_recipes())}")


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise UserError(f"{path} is over 1 MiB, too large for a recipe. Data is given as data.path=FOLDER.")
    try:
        tables = read_toml(path)
    except ValueError as error:
        raise UserError(f'{path} is not valid TOML: {error}. A recipe has [section] and key = "value" lines.') from None
    if not tables:
        raise UserError(f"{path} has no settings in it. Check the file, or name a packaged recipe.")
    settings: dict[str, Any] = {}
    for name, table in tables.items():
        settings |= {f"{name}.{key}": table[key] for key in table} if isinstance(table, dict) else {name: table}
    return settings


def _nearest_key(key: str) -> str:
    section, _, name = key.rpartition(".")
    if same_name := [known for known in KEYS if known.endswith(f".{name}")]:
        return f"Did you mean {' or '.join(same_name)}?"
    return suggest(key, [known for known in KEYS if known.startswith(f"{section}.")] or KEYS)


def _describe(error: ValidationError, settings: Mapping[str, Any]) -> list[str]:
    reasons: dict[str, list[str]] = {}  # a key with two possible types fails twice
    for problem in error.errors():
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable to")[0]
        reasons.setdefault(".".join(map(str, problem["loc"][:2])), []).append(reason[0].lower() + reason[1:])
    return [
        (f"{key}={settings[key]!s:.200}: it " if key in settings else f"[{key}] ") + ", or it ".join(texts) + "."
        for key, texts in reasons.items()
    ]
