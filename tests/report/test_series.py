import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.core import redact
from rankwise.report import axis
from rankwise.report.curve import HEIGHT, loss_curve, sparkline
from rankwise.report.series import LARGEST, read_metrics, thin
from tests.report.runs import long_run, write_rows
from tests.tiny import rankwise

NUMBERS = st.floats(-LARGEST, LARGEST, width=64)


@given(st.lists(NUMBERS | st.just(np.nan), min_size=1, max_size=200), st.integers(1, 50))
def test_thinning_keeps_the_extremes(values, most):
    y = np.array([0.0, *values])
    found = thin(np.arange(len(y)) ** 2.0, y, most)
    assert len(found.x) <= most
    assert (found.low.min(), found.high.max()) == (np.nanmin(y), np.nanmax(y))


@given(st.lists(NUMBERS, min_size=1, max_size=20))
def test_an_axis_has_room_for_any_values(values):
    found = axis.around(np.array(values))
    assert all(0 <= place <= 100 for place in [*found.place(np.array(values)), *(at for at, _ in found.ticks())])


@given(st.lists(st.dictionaries(st.sampled_from(["step", "loss"]), st.none() | st.text() | NUMBERS)))
def test_any_rows_are_read_in_the_order_of_their_steps(tmp_path_factory, rows):
    write_rows(path := tmp_path_factory.getbasetemp() / "rows.jsonl", rows)
    steps = read_metrics(path)["step"]
    assert (np.diff(steps) > 0).all()
    assert set(steps) >= {row["step"] for row in rows if isinstance(row.get("step"), float)}


def test_the_terminal_curve_falls_and_shows_a_spike_of_one_step(tmp_path):
    run = long_run(tmp_path / "run", 20_000, 1, reading_seconds=5000, spike=15_000)
    lines = loss_curve(run.metrics_file, 70, unicode=False).splitlines()
    assert max(map(len, lines)) <= 70
    assert lines[HEIGHT // 4].rindex("*") - 9 == pytest.approx(0.75 * 60, abs=1)
    assert lines[-1].endswith("step 20,000")
    line = sparkline(run.metrics_file)
    assert (line[0], line[-1]) == ("█", "▁")


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_status_draws_the_curve_in_what_the_terminal_can_show(finished_run, encoding):
    shown = rankwise("status", finished_run, env={"PYTHONIOENCODING": encoding}).out
    assert ("loss, o validation" in shown, shown.isascii()) == (True, encoding == "ascii")


@pytest.mark.parametrize(
    "line",
    ["export HF_TOKEN={}", "'api_key': '{}'", "run --password {}", "Authorization: Bearer {}", "https://me:{}@host/x"],
)
def test_a_value_that_a_line_calls_secret_is_hidden(line):
    assert "hunter22" not in redact.without(line.format("hunter22"), [])


@pytest.mark.parametrize(
    "line", ["max_tokens=1000000", "TOKENIZERS_PARALLELISM=false", "token: 5025700", "data.tokenizer=openai/gpt2"]
)
def test_words_about_tokens_are_not_secrets(line):
    assert redact.without(line, []) == line
