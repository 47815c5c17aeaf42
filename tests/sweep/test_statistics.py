"""The intervals and the scaling law, with scipy as the oracle."""

import numpy as np
import pytest
from scipy import optimize, stats

from rankwise.sweep.intervals import t_quantile
from rankwise.sweep.scaling_law import fit_law


def law(compute, floor=1.7, scale=1.8, exponent=0.155):
    return floor + scale * (np.asarray(compute) / 1e15) ** -exponent


def ladder(sizes, seeds):
    return np.repeat(1e15 * 4.0 ** np.arange(sizes), seeds)


@pytest.mark.parametrize("degrees", [*range(1, 12), 30, 499, 998])
def test_the_t_quantile_is_scipys(degrees):
    assert t_quantile(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-9)


def test_three_exact_points_give_the_law_back_and_the_width_of_a_straight_lines_interval():
    computes = ladder(3, 1)
    fitted = fit_law(list(computes), list(law(computes)))
    assert (fitted.floor, fitted.scale, fitted.exponent) == pytest.approx((1.7, 1.8, 0.155), rel=1e-5)

    x = np.log(computes)
    line = stats.linregress(x, np.log(law(computes)))
    squares = np.sum((x - x.mean()) ** 2)
    error = line.stderr * np.sqrt(squares * (1 + 1 / 3) + (np.log(64e15) - x.mean()) ** 2)
    factor = np.exp(stats.t.ppf(0.975, 1) * error)
    assert fitted.predict(64e15) == pytest.approx(law(64e15) * np.array([1, 1 / factor, factor]), rel=1e-5)


@pytest.mark.parametrize(("sizes", "seeds"), [(4, 1), (3, 2), (6, 3)])
def test_the_fit_and_its_interval_are_those_of_scipys_curve_fit(sizes, seeds):
    computes = ladder(sizes, seeds)
    losses = law(computes) + np.random.default_rng(0).normal(0, 0.01, len(computes))
    numbers, covariance = optimize.curve_fit(law, computes, losses, p0=(1.7, 1.8, 0.155))
    target = 4 * computes[-1]
    gradient = optimize.approx_fprime(numbers, lambda numbers: law(target, *numbers))
    degrees = len(computes) - 3
    variance = np.sum((losses - law(computes, *numbers)) ** 2) / degrees
    margin = stats.t.ppf(0.975, degrees) * np.sqrt(variance + gradient @ covariance @ gradient)
    expected = law(target, *numbers) + np.array([0, -margin, margin])
    assert fit_law(list(computes), list(losses)).predict(target) == pytest.approx(expected, rel=1e-4)


def test_the_floor_is_never_negative():
    fitted = fit_law([1, 4, 16], [3.0, 2.8, 2.3])  # these bend the other way
    (scale, exponent), _ = optimize.curve_fit(lambda x, a, b: a * x**-b, [1, 4, 16], [3.0, 2.8, 2.3], p0=(3, 0.1))
    assert (fitted.floor, fitted.scale, fitted.exponent) == pytest.approx((0, scale, exponent), rel=1e-4)


@pytest.mark.parametrize(
    ("computes", "losses"), [([1, 1, 4, 4], [3, 3.1, 2, 2.1]), ([1, 4, 16], [2, 2.1, 2.2]), ([1, 4, 16], [2, 2, 2])]
)
def test_there_is_no_law_for_two_sizes_or_for_a_loss_that_does_not_fall(computes, losses):
    assert fit_law(computes, losses) is None
