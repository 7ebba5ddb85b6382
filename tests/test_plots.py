"""Extreme groups in a figure, at any size."""

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure

import jaxbayes as jb


def drawn(means, panel):
    """A result with these posterior means, in which group k is called gk."""
    table, fit = jb.shrink(pl.DataFrame({"estimate": [-3.0, 0, 3], "se": 1}), "normal", method="ml")
    table = table.sample(len(means), with_replacement=True).with_columns(
        group=pl.format("g{}", pl.int_range(pl.len())),
        raw=means,
        posterior_mean=means,
        lower=means - 0.2,
        upper=means + 0.2,
    )
    return jb.plot(table.fill_nan(None), fit, panel, figure=Figure()).axes[0]


@pytest.mark.parametrize("size", [40, 399, 10**5])
@pytest.mark.parametrize("outliers", [[20], [-20], [20, -9, 15, 14, 13, 12, -3000]])
def test_outliers_have_their_intervals_and_their_names(size, outliers):
    axes = drawn(np.concatenate([outliers, np.linspace(-2, 2, size), [np.nan]]), "intervals")
    ranks = {label.get_text(): label.get_position()[1] for label in axes.get_yticklabels()}
    intervals = {ends[0, 1]: ends[:, 0] for ends in axes.collections[0].get_segments()}
    for k, mean in enumerate(outliers):
        np.testing.assert_allclose(intervals[ranks[f"g{k}"]], [mean - 0.2, mean + 0.2])
        assert axes.get_xlim()[0] < mean < axes.get_xlim()[1]
    heights = axes.transData.transform([(0, rank) for rank in ranks.values()])[:, 1]
    assert np.diff(heights).min() > axes.bbox.height / 32


def test_outliers_too_many_to_name_are_still_drawn():
    axes = drawn(np.append(np.linspace(-2, 2, 10**4), np.arange(20, 60)), "intervals")
    assert {*range(20, 60)} <= {*axes.collections[1].get_offsets()[:, 0]}


def test_a_log_scale_hides_no_negative_group():
    axes = drawn(np.append(-5, np.geomspace(1, 1e4, 5000)), "intervals")
    assert axes.get_xlim()[0] < -5


@pytest.mark.parametrize("size", [50, 10**4])
def test_groups_off_the_scale_are_marked_at_its_edge(size):
    axes = drawn(np.append([500, -70], np.linspace(-2, 2, size)), "shrinkage")
    low, high = axes.get_xlim()
    assert axes.collections[1].get_offsets().tolist() == [[low, low], [high, high]]
    assert [text.get_text() for text in axes.texts] == ["g1: -70 to -70", "g0: 500 to 500"]
