"""The commands of docs/choosing.md run as written, and lead to the right decisions."""

import re
import shlex
from pathlib import Path

import bayes_reference
import numpy as np
import openpyxl
import polars as pl
import pytest
from scipy import optimize, special, stats

from jaxbayes import cli

pytestmark = pytest.mark.end_to_end

ROOT = Path(__file__).parents[1]
DATA = ROOT / "configs/data"


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """Run the shell blocks under a heading, and give what they printed."""
    monkeypatch.chdir(tmp_path)
    Path("configs").symlink_to(ROOT / "configs")

    def run(heading):
        sections = (ROOT / "docs/choosing.md").read_text(encoding="utf-8").split("\n### ")
        (section,) = [text for text in sections if text.startswith(heading)]
        script = "".join(re.findall(r"^```sh\n(.*?)^```", section, re.S | re.M))
        for program, *arguments in map(shlex.split, script.replace("\\\n", "").splitlines()):
            assert (program, cli.main(arguments)) == ("jaxbayes", 0)
        return capsys.readouterr().out

    return run


def sheet(name):
    header, *rows = openpyxl.load_workbook(name).active.values
    return {row[1]: dict(zip(header, row, strict=True)) for row in rows}


def test_the_actuary(follow):
    """The slope of age is glmmTMB's."""
    assert re.search(r"age +-0\.0123", follow("An actuary"))
    relativities = pl.read_csv("relativities.csv").filter(factor="vehicle")
    fitted = pl.read_csv("fitted.csv")
    largest = fitted.group_by(level="vehicle").agg(pl.sum("cost", "years")).top_k(10, by="years")
    own = largest.join(relativities, "level")
    ours, observed = np.log([own["posterior_mean"], own["cost"] / own["years"]])
    np.testing.assert_allclose(ours - ours.mean(), observed - observed.mean(), atol=0.2)
    assert fitted["expected"].sum() == pytest.approx(fitted["cost"].sum())
    header, *rows = openpyxl.load_workbook("premiums.xlsx").active.values
    premiums = pl.DataFrame(rows, header, orient="row")
    frequency, severity = (pl.read_csv(f"{x}.csv")["posterior_mean"] for x in ("frequency", "severity"))
    np.testing.assert_allclose(frequency * severity, premiums["posterior_mean"], rtol=0.25)
    widths = premiums["upper"] / premiums["lower"]
    assert widths[11:].min() > widths[:11].max()


def test_the_profiler(follow):
    follow("A profiler")
    deaths = pl.read_csv(DATA / "simulated_admissions.csv").group_by("hospital").agg(pl.mean("died"))
    assert deaths.sort("died")["hospital"][-2] == "H10"
    assert pl.read_csv("flagged.csv")["level"].to_list() == ["H05", "H15"]
    hospitals = {row["level"]: row for row in pl.read_csv("hospitals.csv").iter_rows(named=True)}
    for name, odds_ratio in (("H05", np.e), ("H10", 1)):  # as simulated
        assert hospitals[name]["lower"] < odds_ratio < hospitals[name]["upper"]
    assert hospitals["H05"]["rank_upper"] < hospitals["H10"]["rank"] < hospitals["H18"]["rank"]
    assert Path("hospitals.png").read_bytes().startswith(b"\x89PNG")


def test_the_fleet_underwriter(follow):
    """The premiums are from cm(~region + region:fleet) in actuar 3.3-7."""
    printed = follow("A fleet underwriter")
    rates, premiums = sheet("rates.xlsx"), sheet("premiums.xlsx")
    staying = {"F001": 471.14950909, "F011": 1130.95266527, "F027": 866.72224277}
    joining = {"F033": 787.29282938, "F034": 517.91840026, "F035": 602.00540695}
    for table, expected in ((rates, staying), (premiums, staying | joining)):
        assert {fleet: table[fleet]["posterior_mean"] for fleet in expected} == pytest.approx(expected)
    assert rates.keys() - premiums.keys() == {"F005", "F014", "F023"}
    assert premiums["F033"]["vehicle_years"] == 41.5
    assert premiums["F033"]["expected"] == pytest.approx(41.5 * joining["F033"])
    assert "3 of the history's groups have no new rows" in printed
    assert "never saw, such as 'Islands'" in printed


def test_the_genomics_statistician(follow):
    follow("Genomics")
    genes = pl.read_csv(DATA / "simulated_genes.csv").rename({"": "group"})
    squares = genes["se"].to_numpy() ** 2
    _, df, _, scale = stats.f.fit(squares, f0=4, floc=0, scale=0.03)
    # The posterior of the prior's df and scale, on a grid about their maximum.
    dfs, scales = df * np.geomspace(0.4, 3, 21)[:, None, None], scale * np.geomspace(0.8, 1.25, 21)[:, None]
    logs = stats.f.logpdf(squares, 4, dfs, scale=scales).sum(axis=-1, keepdims=True)
    weights = special.softmax(logs + bayes_reference.log_strawderman(np.log(4 / dfs)))
    moderated = (weights * (dfs + 4) / (dfs * scales + 4 * squares)).sum(axis=(0, 1)) ** -0.5
    np.testing.assert_allclose(pl.read_csv("moderated.csv")["moderated_se"], moderated, rtol=1e-3)

    # The list of one who knows the prior that the effects were drawn from.
    effects, estimates = np.linspace(-8, 8, 3200), genes["logFC"].to_numpy()
    slab = stats.t.pdf(estimates[:, None], df + 4, effects, moderated[:, None]) * stats.norm.pdf(
        effects, 0, 1.2
    )
    below, above = 0.15 * (effects[1] - effects[0]) * slab.reshape(-1, 2, 1600).sum(axis=2).T
    null = 0.85 * stats.t.pdf(estimates, df + 4, 0, moderated)
    lfsr = (null + np.minimum(below, above)) / (null + below + above)
    count = int(np.sum(np.cumsum(np.sort(lfsr)) <= 0.05 * np.arange(1, 1001)))
    hits = pl.read_csv("hits.csv").join(genes, "group", maintain_order="left")
    assert len({*hits["group"]} ^ {*genes["group"].gather(np.argsort(lfsr)[:count])}) <= 0.05 * count
    assert hits["lfsr"].is_sorted()
    wrong = (hits["posterior_mean"] * hits["true_logFC"] <= 0).sum()
    assert wrong <= stats.binom.ppf(0.99, hits.height, 0.05)


def chance_of_a_lift(past, today):
    """Under the default hyperprior of the past tests, by brute force."""
    y, se = pl.concat([past, today], how="diagonal")["lift_percent", "se"].to_numpy().T
    typical = 2 * np.log(se[:-1].mean())
    return 1 - bayes_reference.normal(y, se, lambda t: bayes_reference.log_strawderman(t - typical))[3](0)[-1]


def test_the_experimenter(follow):
    printed = follow("An experimenter")
    assert "metric 'referrals' has no saved fit" in printed
    past, today = (pl.read_csv(DATA / f"simulated_{name}.csv") for name in ("past_tests", "todays_test"))
    y, se, launched = past.filter(metric="conversion")["lift_percent", "se", "launched"].to_numpy().T
    means = bayes_reference.normal(
        y, se, lambda t: bayes_reference.log_strawderman(t - 2 * np.log(se.mean()))
    )[1]
    total = float(re.search(r"conversion, launched: (\S+),", printed)[1])
    assert (total, y @ launched) == pytest.approx((means @ launched, 8.92), rel=1e-4)
    expected = [chance_of_a_lift(past.filter(metric=x), today.filter(metric=x)) for x in today["metric"][:3]]
    assert pl.read_csv("today.csv")["exceeds"].to_list() == pytest.approx([*expected, None], abs=1e-4)
    borrowed = pl.read_csv("borrowed.csv").filter(metric="referrals")
    assert borrowed["exceeds"].item() == pytest.approx(chance_of_a_lift(past, today[3:]), abs=1e-4)


def test_the_meta_analyst(follow):
    pooled, printed = follow("A meta-analyst").split("Drew studies.png")
    y, v, latitude = pl.read_csv(DATA / "bcg_escalc.csv")["yi", "vi", "ablat"].to_numpy().T
    # The mean of a study that has no data is the pooled effect.
    typical = 2 * np.log(np.sqrt(v).mean())
    means = bayes_reference.normal(
        np.append(y, 0), np.append(np.sqrt(v), 1e6), lambda t: bayes_reference.log_strawderman(t - typical)
    )[1]
    assert float(re.search(r"  mean +(\S+)", pooled)[1]) == pytest.approx(means[-1], rel=1e-4)

    x, t = np.column_stack([np.ones(13), latitude]), np.linspace(-20, 10, 6001)
    precision = 1 / (np.exp(t)[:, None] + v)
    covariance = np.linalg.inv(np.einsum("ti,ia,ib->tab", precision, x, x))
    line = np.einsum("tab,tb->ta", covariance, (precision * y) @ x)
    logs = (
        stats.norm.logpdf(y, line @ x.T, precision**-0.5).sum(axis=1) + np.linalg.slogdet(covariance)[1] / 2
    )
    weights = special.softmax(logs + bayes_reference.log_strawderman(t - typical))

    def interval(point, added):
        nodes = stats.norm(line @ point, np.sqrt(covariance @ point @ point + added))
        return [optimize.brentq(lambda x, p=p: weights @ nodes.cdf(x) - p, -9, 9) for p in (0.025, 0.975)]

    def shown(start):
        return [float(x) for x in re.search(rf"{start}.* (\S+) to (\S+)", printed).groups()]

    tau = np.exp(np.interp([0.025, 0.975], np.cumsum(weights) - weights / 2, t) / 2)
    np.testing.assert_allclose(shown("tau"), tau, rtol=1e-3)
    np.testing.assert_allclose(shown("  intercept"), interval([1, 0], 0), rtol=1e-4)
    np.testing.assert_allclose(shown("  ablat"), interval([0, 1], 0), rtol=1e-4)
    new = pl.read_csv("studies.csv").filter(study="(new)")
    np.testing.assert_allclose(new["lower", "upper"], [interval([1, 30], np.exp(t))], atol=1e-5)
    assert Path("studies.png").read_bytes().startswith(b"\x89PNG")
