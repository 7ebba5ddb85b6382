"""Forest, funnel, rank and QQ plots, and extreme groups in a figure, at any size."""

import numpy as np
import polars as pl
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from scipy import stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods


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


def studies(size):
    """Study s0 is far from the rest."""
    random = np.random.default_rng(1)
    se = random.uniform(0.5, 1.5, size)
    estimate = np.append(14, random.normal(0, np.hypot(1, se[1:])))
    return pl.DataFrame({"group": [f"s{k}" for k in range(size)], "estimate": estimate, "se": se})


def panel(result, name):
    return jb.plot(result, name, figure=Figure()).axes[0]


def names(axes):
    return [label.get_text() for label in axes.get_yticklabels()]


@pytest.mark.parametrize("size", [20, 2000])
def test_an_outlier_is_named_in_each_plot(size):
    result = jb.shrink(studies(size), "normal", ranks=True)
    assert names(panel(result, "forest"))[0] == names(panel(result, "ranks"))[0] == "s0"
    assert panel(result, "funnel").texts[0].get_text() == panel(result, "check").texts[0].get_text() == "s0"


def test_a_qq_plot_gives_no_names_from_a_reordered_table():
    table, fit = jb.shrink(studies(20), "normal")
    assert not jb.plot(table.reverse(), fit, "check", figure=Figure()).axes[0].texts


def test_a_forest_holds_each_interval_and_the_pooled_one():
    axes = panel(jb.fit(likelihoods.Normal([-3, 0, 3], 1), dist.Normal, method="reml"), "forest")
    z = stats.norm.ppf(0.975)
    np.testing.assert_allclose(axes.collections[0].get_segments()[2][:, 0], [3 - z, 3 + z])
    np.testing.assert_allclose(np.ptp(axes.patches[0].get_xy()[:, 0]), 2 * z * 3**0.5)
    assert names(axes) == ["0", "1", "2", "Pooled (τ = 2.8, I² = 89%)", "A new study"]


def test_a_funnels_limits_are_quantiles_of_the_marginal():
    fit = jb.fit(likelihoods.Normal([-3, 0, 3], 1), dist.Normal, method="ml")
    upper, se = panel(fit, "funnel").lines[1].get_xydata().T
    np.testing.assert_allclose(stats.norm.cdf(upper, 0, np.hypot(5**0.5, se)), 0.975, atol=0.0035)  # 4 se


def test_a_mixed_models_funnel_has_the_limits_of_a_balanced_anova():
    """The mean squares are 32 between groups and 2 within, so a group's mean has the variance 15 + 1."""
    rows = pl.DataFrame({"y": [1.0, 3, 5, 7, 9, 11], "g": [*"aabbcc"]})
    axes = panel(jb.shrink(rows, "normal", formula="y ~ (1 | g)", method="reml"), "funnel")
    upper, se = axes.lines[1].get_xydata().T
    np.testing.assert_allclose(upper, stats.norm.ppf(0.975, 0, np.hypot(15**0.5, se)), rtol=1e-5)
    np.testing.assert_allclose(axes.lines[-1].get_xydata(), [[-4, 1], [0, 1], [4, 1]], atol=1e-5)


def test_a_funnels_labels_cover_no_point_and_no_other_label():
    axes = panel(jb.shrink(studies(300), "normal", method="ml"), "funnel")
    FigureCanvasAgg(axes.figure).draw()
    points = axes.transData.transform(axes.lines[-1].get_xydata())
    boxes = [Text.get_window_extent(text) for text in axes.texts]  # without the arrows
    assert [box.count_contains(points) for box in boxes] == [0] * 6
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 6


def test_the_command_line_draws_the_panels_that_are_named(command, tmp_path):
    studies(20).write_csv(data := tmp_path / "studies.csv")
    flags = data, "--model", "normal", "--panel", "ranks"
    table, _ = command("fit", *flags, "--panel", "forest", "--plot", picture := tmp_path / "a.svg")
    assert "rank" in table.columns
    assert all(title in picture.read_text() for title in ("Ranks", "Forest plot"))
    assert "needs --plot" in command("fit", *flags)[1]
