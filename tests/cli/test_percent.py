import pytest

from rankwise.cli.lens.intervene import format_percent


@pytest.mark.parametrize(
    ("probability", "shown"), [(1, "100.00%"), (1e-4, "0.01%"), (4e-5, "0.0040%"), (1e-6, "0.0001%"), (3e-9, "3e-07%")]
)
def test_a_small_probability_is_written_in_plain_digits_while_they_fit(probability, shown):
    assert format_percent(probability) == shown
