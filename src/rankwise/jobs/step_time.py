"""How long a run's steps take, judging by its newest metrics."""

from typing import Any


def measure_step_seconds(rows: list[dict[str, Any]]) -> float:
    """Return the time of a step at the speed of the last row, or 0 if no row has a speed."""
    rows = [row for row in rows if row.get("tokens_per_s") and row.get("tokens") and row.get("step")]
    if not rows:
        return 0
    last = rows[-1]
    # The totals of a branch include its parent's steps, which may have had another size.
    first = rows[0] if rows[0]["step"] < last["step"] else {"step": 0, "tokens": 0}
    return (last["tokens"] - first["tokens"]) / (last["step"] - first["step"]) / last["tokens_per_s"]
