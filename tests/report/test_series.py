import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from rankwise.report import axis
from rankwise.report.series import MAX_VALUE, downsample, read_metrics
from tests.report.runs import write_rows

NUMBERS = st.floats(-MAX_VALUE, MAX_VALUE, width=64)
ANY_VALUES = st.none() | st.sampled_from(["", "text", "1.5", "nan"]) | NUMBERS


@given(st.lists(NUMBERS | st.just(np.nan), min_size=1, max_size=200), st.integers(1, 50))
def test_downsampling_keeps_the_extremes(values, max_points):
    y = np.array([0.0, *values])
    points = downsample(np.arange(len(y)) ** 2.0, y, max_points)
    assert len(points.x) <= max_points
    assert points.low.min() == np.nanmin(y)
    assert points.high.max() == np.nanmax(y)


@given(st.lists(NUMBERS, min_size=1, max_size=20))
@example([1.0, 1e-313])
def test_an_axis_has_room_for_any_values(values):
    y = axis.for_values(np.array(values))
    assert all(0 <= position <= 100 for position in y.positions(values))
    assert all(0 <= tick.position <= 100 for tick in y.ticks())


@given(st.lists(st.dictionaries(st.sampled_from(["step", "loss"]), ANY_VALUES)))
def test_any_rows_are_read_in_the_order_of_their_steps(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "rows.jsonl"
    write_rows(path, rows)
    steps = read_metrics(path)["step"]
    assert (np.diff(steps) > 0).all()
    assert set(steps) >= {row["step"] for row in rows if isinstance(row.get("step"), float)}
