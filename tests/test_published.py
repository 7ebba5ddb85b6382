"""Estimates as they are published: intervals, p-values, ratios, and two arms in a row."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import reference
from matplotlib.figure import Figure
from polars.testing import assert_frame_equal
from scipy import stats

import jaxbayes as jb

RATIOS = Path(__file__).parent / "files" / "odds_ratios.csv"
ARMS = reference.load("two_arms_simulated")
EVENTS = pl.DataFrame({k: v for k, v in ARMS.columns.items() if k.endswith(("events", "total"))})
MEANS = pl.DataFrame(ARMS.columns).drop(EVENTS.columns)
ESTIMATE, SE = np.array([-1.2, 0.4, 2.5, 0.9, -0.3, 30.0]), np.array([0.5, 0.7, 1.1, 0.4, 0.9, 1.0])
PLAIN = pl.DataFrame({"estimate": ESTIMATE, "se": SE})


def shrunk(table, **options):
    return jb.shrink(table, "normal", **{"method": "ml"} | options)


def published(form, noise=stats.norm, level=0.95):
    reach = noise.ppf((1 + level) / 2) * SE
    forms = {
        "interval": {"lower": ESTIMATE - reach, "upper": ESTIMATE + reach},
        "p": {"p": 2 * noise.sf(abs(ESTIMATE) / SE)},
    }
    return pl.DataFrame({"estimate": ESTIMATE} | forms[form])


@pytest.mark.parametrize("form", ["interval", "p"])
def test_an_interval_or_a_p_value_gives_what_the_se_does(form):
    result = shrunk(published(form))
    assert_frame_equal(result.table, shrunk(PLAIN).table, rel_tol=1e-7)
    assert_frame_equal(result.apply(published(form)), result.apply(PLAIN, columns={"se": "se"}))


@pytest.mark.parametrize("form", ["interval", "p"])
def test_a_df_makes_them_those_of_a_t_test(form):
    saved = shrunk(PLAIN)
    columns = {name: name for name in published(form).columns} | {"df": 5}
    found = saved.apply(published(form, stats.t(5)), columns=columns)
    np.testing.assert_allclose(found["weight"], SE**-2, rtol=1e-8)


def test_an_interval_at_another_level():
    found = shrunk(published("interval", level=0.8), interval_level=0.8).table
    np.testing.assert_allclose(found["weight"], SE**-2)


@pytest.mark.parametrize("form", ["interval", "p"])
def test_ratios_are_shrunk_as_logs_and_reported_as_ratios(form):
    ratios = published(form).with_columns(pl.exclude("p").exp())
    found = shrunk(ratios, log=True, threshold=2, predict=True).table
    logs = shrunk(PLAIN, threshold=np.log(2), predict=True).table
    for name in ("raw", "prior_mean", "posterior_mean", "lower", "upper"):
        np.testing.assert_allclose(found[name], np.exp(logs[name]), rtol=1e-7)
    for name, same in (("log_mean", "posterior_mean"), ("log_sd", "posterior_sd"), ("exceeds", "exceeds")):
        np.testing.assert_allclose(found[name], logs[same], rtol=1e-6)


def test_a_file_of_odds_ratios_asks_for_log_and_then_gives_scipys_fit(command, tmp_path):
    flags = [RATIOS, "--model", "normal", "--method", "reml", "--column", "estimate=odds_ratio"]
    assert "lower=NAME with upper=NAME" in command("fit", *flags)[1]
    flags += ["--column", "lower=ci_low", "--column", "upper=ci_high"]
    assert "looks like ratios; to shrink their logs, use --log" in command("fit", *flags)[1]
    assert command("fit", *flags, "--no-log")[0] is not None
    table, summary = command(
        "fit", *flags, "--log", "--save", tmp_path / "a.json", "--plot", tmp_path / "a.png"
    )
    assert "loc = -0.3538, scale = 0.35611" in summary
    assert "ratio 0.70202" in summary
    assert_frame_equal(command("apply", tmp_path / "a.json", RATIOS)[0], table)


def test_ratios_are_known_by_their_lopsided_intervals():
    with pytest.raises(ValueError, match="use log=True; to take them as they are, use log=False"):
        shrunk(published("interval").select(pl.all().exp()))


def test_a_pooled_row_among_published_intervals_is_refused():
    weights = SE[:5] ** -2
    mean, reach = np.average(ESTIMATE[:5], weights=weights), 1.96 * weights.sum() ** -0.5
    pooled = pl.DataFrame({"estimate": mean, "lower": mean - reach, "upper": mean + reach})
    table = pl.concat([published("interval")[:5], pooled]).select(pl.all().exp().round(2))
    with pytest.raises(ValueError, match="row 6 is the total"):
        shrunk(table.with_columns(study=pl.Series([*"abcde", "Overall"])), log=True)


@pytest.mark.parametrize(
    ("measure", "table", "effect"),
    [
        ("RD", EVENTS, "difference"),
        ("RR", EVENTS, "log-risk-ratio"),
        ("OR", EVENTS, "log-odds-ratio"),
        ("MD", MEANS, "difference"),
        ("SMD", MEANS, "standardised-difference"),
        ("ROM", MEANS, "log-mean-ratio"),
    ],
)
def test_two_arms_give_metafors_effect_sizes(measure, table, effect):
    result = shrunk(table, effect=effect)
    ARMS.check(result.table["raw"], ARMS.values[f"{measure}_yi"])
    ARMS.check(1 / result.table["weight"], ARMS.values[f"{measure}_vi"])
    assert_frame_equal(result.apply(table), result.table)


@pytest.mark.parametrize(("measure", "table"), [("RR", EVENTS), ("ROM", MEANS)])
def test_the_lift_is_the_ratio_less_one(measure, table):
    found, ratio = shrunk(table, effect="lift").table, np.exp(ARMS.values[f"{measure}_yi"])
    ARMS.check(found["raw"], ratio - 1)
    ARMS.check(1 / found["weight"], ratio**2 * ARMS.values[f"{measure}_vi"])


def test_log_odds_ratios_can_be_reported_as_ratios():
    ARMS.check(shrunk(EVENTS, effect="log-odds-ratio", log=True).table["raw"], np.exp(ARMS.values["OR_yi"]))


def test_a_row_with_an_empty_arm_gets_the_prior():
    empty = pl.concat([EVENTS, EVENTS[:1].with_columns(control_events=0.0, control_total=0.0)])
    found = shrunk(empty, effect="difference").table
    assert found["status"][-1].startswith("no_data")
    assert_frame_equal(found[:-1], shrunk(EVENTS, effect="difference").table)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (EVENTS, {}, "choose an `effect` among difference, lift, log-risk-ratio"),
        (MEANS, {"effect": "log-odds-ratio"}, "for two arms' means, choose an `effect` among"),
        (EVENTS, {"effect": "log-mean-ratio"}, "for two arms' events, choose an `effect` among"),
        (EVENTS, {"effect": "lift", "log": True}, "a lift is none"),
        (EVENTS, {"effect": "lift", "columns": {"se": 1}}, "name no column for se"),
        (
            EVENTS.with_columns(control_total=20),
            {"effect": "lift"},
            "row 3, column 'control_events': 41.0 events",
        ),
        (
            MEANS.with_columns(control_mean=-1),
            {"effect": "lift"},
            "row 1, column 'control_mean': a lift needs",
        ),
        (
            MEANS.with_columns(control_sd=-1),
            {"effect": "difference"},
            "column 'control_sd': -1.0 is negative",
        ),
        (PLAIN, {"log": True}, "row 1, column 'estimate': a ratio must be positive"),
        (PLAIN, {"interval_level": 0.9}, "is that of the columns lower and upper"),
        (published("p").with_columns(p=0), {}, "a p-value of 0 does not determine the se"),
        (published("p").with_columns(p=5), {}, "must lie between 0 and 1"),
        (published("interval").with_columns(lower=0), {}, "row 1, column 'lower': 0.0 is on the wrong side"),
        (
            pl.DataFrame({"group": [1, 1], "value": [1, 2]}),
            {},
            'raw measurements.* model="location", credibility',
        ),
        (PLAIN.drop("se"), {}, "no column 'se'.* raw measurements"),
    ],
)
def test_mistakes_are_named(table, options, message):
    with pytest.raises(ValueError, match=message):
        shrunk(table, **options)


@pytest.mark.parametrize("row", [(0.4, 0.0, 3.0), (0.4, 0.1, np.inf), (0.0, 0.0, 2.0)])
def test_one_open_interval_does_not_hide_that_they_are_ratios(row):
    ratios = published("interval").select(pl.all().exp())
    with pytest.raises(ValueError, match="looks like ratios"):
        shrunk(pl.concat([ratios, pl.DataFrame([row], ratios.columns, orient="row")]))


def test_an_interval_goes_before_an_se_that_may_be_the_ratios_own():
    ratios = published("interval").select(pl.all().exp()).with_columns(se=np.exp(ESTIMATE) * SE)
    np.testing.assert_allclose(shrunk(ratios, log=True).table["weight"], SE**-2)
    named = shrunk(ratios, log=True, columns={"se": "se"})
    np.testing.assert_allclose(named.table["weight"], ratios["se"].to_numpy() ** -2)
    assert "any given se are of logs" in named.summary
    narrow = published("interval", level=0.8).with_columns(se=1.0)
    np.testing.assert_allclose(shrunk(narrow, interval_level=0.8).table["weight"], SE**-2)


def test_a_row_of_sums_among_ratios_is_refused():
    ratios = published("interval")[:5].select(pl.all().exp().round(2))
    table = pl.concat([ratios, ratios.sum()]).with_columns(study=pl.Series([*"abcde", "Total"]))
    with pytest.raises(ValueError, match="row 6 is the total"):
        shrunk(table, log=True)


def test_the_summary_says_which_rows_were_not_taken_as_given():
    given = published("p")
    assert "does not determine the se" not in shrunk(given).summary
    for row in ((0.0, 0.9), (0.01, 1.0)):
        longer = pl.concat([given, pl.DataFrame([row], given.columns, orient="row")])
        assert "does not determine the se" in shrunk(longer).summary
    full = EVENTS.with_columns(treatment_events=1, control_events=2)
    assert "a half" not in shrunk(full, effect="lift").summary
    for events in (0, "control_total"):
        assert "a half was added" in shrunk(full.with_columns(control_events=events), effect="lift").summary


def test_a_bound_on_a_p_value_is_not_called_missing():
    with pytest.raises(ValueError, match=r"'<0\.001' is not a number; a bound does not determine the se"):
        shrunk(pl.DataFrame({"estimate": [1, 2], "p": ["0.2", "<0.001"]}))


def test_ratios_are_drawn_with_plain_numbers():
    ratios = pl.DataFrame({"estimate": [0.6, 0.9, 1.5, 2.2, 3.3], "se": 0.2})
    axes = jb.plot(shrunk(ratios, log=True), "shrinkage", figure=Figure()).axes[0]
    assert {"0.6", "1", "2", "3"} <= {x.get_text() for x in axes.get_xticklabels(which="both")}
