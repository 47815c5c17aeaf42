import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.core.units import format_ranges, parse_ranges, parse_size


@given(st.sets(st.integers(0, 60)), st.sampled_from([",", ", "]))
def test_a_written_list_reads_back(numbers, separator):
    ranges = parse_ranges(format_ranges(numbers, separator))
    assert [number for each in ranges for number in each] == sorted(numbers)


@pytest.mark.parametrize("text", ["3-1", "a", "1-", "-1", "1.5", "1 2"])
def test_a_bad_range_is_named(text):
    with pytest.raises(ValueError, match=text):
        parse_ranges(f"0,{text}")


@pytest.mark.parametrize("text", ["1.5G", " 1.5 gb", "1.5GiB", "1536M", "1572864k"])
def test_sizes_are_read_as_slurm_reads_them(text):
    assert parse_size(text) == 3 * 2**29


def test_a_bare_number_needs_a_default_unit():
    assert parse_size("64", default_unit="M") == 64 * 2**20
    with pytest.raises(ValueError, match="64"):
        parse_size("64")
