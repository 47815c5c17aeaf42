"""The settings of runs, as pages and tables show them."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankwise.core import redact
from rankwise.store.run import RunFolder
from rankwise.sweep.choices import applies


def read_settings(path: Path) -> dict[str, Any]:
    """Return the settings that have an effect on a run, by their dotted key. A third-party job has none."""
    run = RunFolder(path)
    if not run.is_training_run():
        return {}
    settings = redact.without_in(run.manifest().config.flat())
    return {key: value for key, value in settings.items() if applies(key, settings)}


def group_settings(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the settings that have a value, by section."""
    sections: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in settings.items():
        if value is not None:
            section, _, name = key.partition(".")
            sections[section][name] = value
    return sections
