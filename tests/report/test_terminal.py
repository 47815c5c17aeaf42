import io
from contextlib import redirect_stdout

import pytest

from rankwise.cli import main
from rankwise.report.sparkline import sparkline
from rankwise.report.tables import format_table
from rankwise.report.terminal_curve import HEIGHT, loss_curve
from tests.report.runs import long_run


def test_a_table_is_aligned_and_has_no_empty_columns_or_control_characters():
    rows = [{"RUN": "a", "JOB": "", "STEP": "1"}, {"RUN": "long\x1b", "JOB": "", "STEP": ""}]
    assert format_table(rows) == "RUN   STEP\na     1\nlong"


def test_the_terminal_curve_falls_and_shows_a_spike_of_one_step(tmp_path):
    run = long_run(tmp_path / "run", 20_000, 1, reading_seconds=5000, spike=15_000)
    lines = loss_curve(run.metrics_file, 70, unicode=False).splitlines()
    assert max(map(len, lines)) <= 70
    _label, _, chart_row = lines[HEIGHT // 4].partition("|")
    assert chart_row.rindex("*") == pytest.approx(0.75 * 60, abs=1)
    assert lines[-1].endswith("step 20,000")

    blocks = sparkline(run.metrics_file)
    assert blocks[0] == "█"
    assert blocks[-1] == "▁"


@pytest.mark.parametrize(("encoding", "has_stars"), [("utf-8", False), ("ascii", True)])
def test_status_draws_the_curve_in_what_the_terminal_can_show(encoding, has_stars, tmp_path):
    run = long_run(tmp_path / "run", 400, 1)
    terminal = io.TextIOWrapper(io.BytesIO(), encoding)
    with redirect_stdout(terminal):
        assert main(["status", str(run.path)]) == 0
    terminal.seek(0)
    text = terminal.read()
    assert "loss, o validation" in text
    assert "?" not in text
    assert ("*" in text) == has_stars
