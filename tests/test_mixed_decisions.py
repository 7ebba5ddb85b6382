"""Totals, ranks, hits and the check of a mixed model's effects, against dense joint algebra."""

import jax
import numpy as np
import polars as pl
import pytest
from mixed_reference import Dense, crossed, fit, indicators
from scipy import special, stats

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods
from jaxbayes.cli import main
from jaxbayes.inference.mixed.pattern import Pattern

CROSSED = "x + (1 | a) + (1 | b)"


def dense_of(y, columns):
    return Dense(y, np.stack([y**0, columns["x"]], 1), [indicators(columns[x]) for x in "ab"], y**0)


def rank_summaries(draws):
    ranks = stats.rankdata(-draws, axis=1)
    return ranks.mean(axis=0), (ranks == 1).mean(axis=0), (ranks <= 3).mean(axis=0)


@pytest.mark.parametrize("solver", ["exact", pytest.param("iterative", marks=pytest.mark.end_to_end)])
def test_totals_of_slopes_and_crossed_effects(solver):
    rng = np.random.default_rng(5)
    a, b, t = rng.integers(0, 20, 200), rng.integers(0, 8, 200), rng.normal(20, 1, 200)
    z = [indicators(a), indicators(b, t**0, t)]
    y = (
        rng.normal(size=20)[a]
        + rng.normal(size=8)[b]
        + rng.normal(size=8)[b] * (t - 20)
        + rng.normal(size=200)
    )
    found = fit(y, "t + (1 | a) + (t | b)", {"a": a, "b": b, "t": t}, solver=solver)
    dense = Dense(y, np.stack([t**0, t], 1), z, t**0)
    mean, covariance = dense.posterior(found.covariances.values(), found.residual_sd**2)
    for factor, terms in ("a", [np.s_[2:22]]), ("b", [np.s_[22::2], np.s_[23::2]]):
        weights = rng.normal(1, 1, len(found.levels[factor]))
        total = found.posterior(factor).total(weights)
        np.testing.assert_allclose(total.mean, [weights @ mean[x] for x in terms], rtol=1e-5)
        np.testing.assert_allclose(
            total.variance, [weights @ covariance[x, x] @ weights for x in terms], 1e-5
        )


def test_bayes_against_joint_draws_on_a_grid_of_the_variance():
    """Five precise levels, whose errors are nearly all the intercept's."""
    rng = np.random.default_rng(1)
    a = np.arange(40) % 5
    y = np.array([0, 0.2, 0.5, 3, -2])[a] + rng.normal(size=40)
    post = fit(y, "1 + (1 | a)", {"a": a}, "bayes", np.ones(40)).posterior()
    dense, grid = Dense(y, y[:, None] ** 0, [indicators(a)], y**0), np.geomspace(1e-2, 1e4, 200)
    logs = [dense.log_likelihood([np.eye(1) * x], 1, True) + np.log(x / (1 + 8 * x)) for x in grid]
    counts = rng.multinomial(200_000, special.softmax(logs))
    draws = np.vstack(
        [
            rng.multivariate_normal(*dense.posterior([np.eye(1) * x], 1), n)[:, 1:]
            for x, n in zip(grid, counts, strict=True)
        ]
    )
    for weights in [1, -1, 0, 0, 0], [1, 1, 1, 1, 1], [0, 0, 1, 1, 0]:
        points = np.quantile(draws @ weights, shares := [0.025, 0.3, 0.975])
        np.testing.assert_allclose(post.total(weights).cdf(points[:, None])[:, 0], shares, atol=0.006)
    mean, best, top = rank_summaries(draws)
    np.testing.assert_allclose(post.ranks.mean[:, 0], mean, atol=0.02)
    np.testing.assert_allclose([post.ranks.best[:, 0], post.ranks.top(3)[:, 0]], [best, top], atol=0.012)
    np.testing.assert_allclose(post.hits(side="above").lfsr[:, 0], (draws <= 0).mean(axis=0), atol=0.006)
    np.testing.assert_allclose(post.expected_loss()[:, 0], np.maximum(-draws, 0).mean(axis=0), atol=0.02)


def test_the_ranks_of_many_precise_levels_ignore_the_error_that_they_share():
    rng = np.random.default_rng(2)
    a, se = np.arange(300), np.full(300, 0.03)
    y = rng.normal(size=300)
    found = fit(y, "1 + (1 | a)", {"a": a}, se=se)
    dense = Dense(y, y[:, None] ** 0, [indicators(a)], se**2)
    draws = rng.multivariate_normal(*dense.posterior(found.covariances.values(), 1), 4000)[:, 1:]
    expected = np.quantile(stats.rankdata(-draws, axis=1), [0.025, 0.975], axis=0)
    assert abs(np.array(found.posterior().ranks.interval())[..., 0] - expected).mean() < 0.5


def test_totals_of_a_drift():
    rng = np.random.default_rng(3)
    g, t = np.divmod(rng.permutation(180)[:150], 12)
    t = t // 2
    y = rng.normal(size=(15, 6)).cumsum(axis=1)[g, t] + 3 * rng.normal(size=15)[g] + rng.normal(size=150)
    found = fit(y, "1 + (1 | h) + ar1(t | g)", {"g": g, "h": g // 2, "t": t})
    (name,) = found.terms.keys() - {"h"}
    groups, periods = np.array([x.split(":") for x in found.levels[name]], int).T
    decay = found.parameters["correlation"] ** abs(periods - periods[:, None])
    prior = found.covariances[name] * decay * (groups == groups[:, None])
    z = [1.0 * (g[:, None] == groups) * (t[:, None] == periods), indicators(g // 2)]
    covariances = [prior, found.covariances["h"] + 1e-12]
    mean, covariance = Dense(y, y[:, None] ** 0, z, y**0).posterior(covariances, found.residual_sd**2)
    weights, cells = (periods == 6) - 0.5 * (periods == 2), np.s_[1 : 1 + len(groups)]
    total = found.posterior(name).total(weights)
    expected = weights @ mean[cells], weights @ covariance[cells, cells] @ weights
    np.testing.assert_allclose([total.mean[0], total.variance[0]], expected, rtol=1e-5)
    with pytest.raises(ValueError, match="no ranks"):
        _ = found.posterior(name).ranks


@pytest.mark.end_to_end
def test_counts_against_importance_sampling():
    """One total is nearly all the intercept's error, and the other has none of it."""
    rng = np.random.default_rng(4)
    a, counts = np.arange(6), np.array([3, 9, 14, 22, 40, 65])
    found = jb.fit(
        likelihoods.Poisson(counts), dist.Normal, formula="1 + (1 | a)", covariates={"a": a}, method="ml"
    )
    rates = np.log(rng.gamma(counts, size=(400_000, 6)))  # each level's likelihood, under a flat prior
    variance = found.covariances["a"].item()
    shares = special.softmax(-3 * rates.var(axis=1) / variance)
    draws = rates - rng.normal(rates.mean(axis=1), (variance / 6) ** 0.5)[:, None]
    for weights in [0, 0, 0, 1, 1, 1], [0, 0, 1, -1, 0, 0]:
        total, mean = found.posterior().total(weights), shares @ draws @ weights
        assert total.sd[0] == pytest.approx(np.sqrt(shares @ (draws @ weights - mean) ** 2), rel=0.02)
        assert total.mean[0] == pytest.approx(mean, abs=0.05 * total.sd[0])
    bayes = jb.fit(likelihoods.Poisson(counts), dist.Normal, formula="1 + (1 | a)", covariates={"a": a})
    one = bayes.posterior().total(a == 0)
    np.testing.assert_allclose(one.interval(), np.array(bayes.posterior().interval())[:, 0], rtol=1e-3)
    with pytest.raises(ValueError, match="not normal"):
        jb.check(bayes)


def test_a_factor_without_variance_has_a_sure_total_and_random_ranks():
    a = np.arange(12) % 4
    found = fit(np.repeat([1.0, 2, 4], 4), "1 + (1 | a)", {"a": a})
    assert found.status == jb.Status.BOUNDARY
    np.testing.assert_array_equal(found.posterior().total([1, -1, 0, 0]).interval(), 0)
    np.testing.assert_allclose(found.posterior().ranks.best, 0.25, atol=0.015)
    with pytest.raises(ValueError, match="fewer than 3 levels"):
        jb.check(found)
    with pytest.raises(ValueError, match="one concrete fit"):
        jax.tree.map(lambda x: np.stack([x, x]), found).posterior().total()


def test_scores_are_those_of_a_fixed_shift_for_each_level():
    y, columns = crossed()
    found, dense = fit(y, CROSSED, columns), dense_of(y, columns)
    expected = []
    for level in dense.z[0].T:
        shifted = dense._replace(x=np.column_stack([level, dense.x]))
        mean, covariance = shifted.posterior(found.covariances.values(), found.residual_sd**2)
        expected.append(mean[0] / covariance[0, 0] ** 0.5)
    checked = jb.check(found, factor="a")
    np.testing.assert_allclose(checked.scores[:, 0], expected, atol=1e-6)
    assert checked.findings == ()
    with pytest.raises(TypeError, match="only the normal prior"):
        jb.compare(found, [dist.Normal, dist.StudentT])


def test_an_outlying_level_is_in_the_summary_and_named_in_the_plot():
    y, columns = crossed(rows=300, levels=(30, 7))
    table = pl.DataFrame(columns | {"y": y + 9 * (columns["a"] == 17)})
    result = jb.shrink(table, "normal", formula=f"y ~ {CROSSED}")
    assert "a normal prior does not suit a: 1 of 30 estimates lies" in result.summary
    assert "suit b" not in result.summary
    figure = pytest.importorskip("matplotlib.figure").Figure()
    assert jb.plot(result, "check", figure=figure).axes[0].texts[0].get_text() == "17"


def test_tables(tmp_path, capsys):
    y, columns = crossed()
    table = pl.DataFrame(columns | {"y": y, "chosen": columns["b"] < 2, "w": 1.0})
    settings = {"formula": f"y ~ {CROSSED}", "method": "reml"}
    result = jb.shrink(table, "normal", **settings, hits=0.1, loss=True, top=3, total=["chosen", "hits"])
    mean, covariance = dense_of(y, columns).posterior(
        result.fit.covariances.values(), result.fit.residual_sd**2
    )
    mean, covariance, rows = mean[2:], covariance[2:, 2:], result.groups
    draws = np.random.default_rng(0).multivariate_normal(mean, covariance, 100_000)
    wrong = stats.norm.sf(abs(mean) / covariance.diagonal() ** 0.5)
    np.testing.assert_allclose(rows["lfsr"], wrong, atol=1e-7)
    np.testing.assert_allclose(rows["expected_loss"], np.maximum(-draws, 0).mean(axis=0), atol=0.005)
    np.testing.assert_allclose(rows["in_top"][12:], rank_summaries(draws[:, 12:])[2], atol=0.012)
    hits = np.array([wrong[wrong <= x].mean() <= 0.1 for x in wrong])
    assert result.table.height == hits.sum()
    place = np.arange(19)
    weights = np.array([np.isin(place, [12, 13]), hits & (place < 12), hits & (place >= 12)])
    assert result.totals["total", "factor"].rows() == [("chosen", "b"), ("hits", "a"), ("hits", "b")]
    np.testing.assert_allclose(
        result.totals["posterior_sd"] ** 2, np.diag(weights @ covariance @ weights.T), 1e-6
    )

    table.write_csv(path := tmp_path / "rows.csv")
    main(["fit", str(path), "--model=normal", "--method=reml", f"--formula=y ~ {CROSSED}", "--total=chosen"])
    assert f"chosen, b, (Intercept): {mean[12:14].sum():.5g}" in capsys.readouterr().out
    for changes, message in (
        ({"total": "x"}, "varies within all"),
        ({"total": "w", "columns": {"weight": "w"}}, "sums effects and not rows"),
        ({"ranks": True, "per_row": True}, "for a fit's effects"),
    ):
        with pytest.raises(ValueError, match=message):
            jb.shrink(table, "normal", **settings, **changes)
    with pytest.raises(ValueError, match="for a fit's effects"):
        result.apply(table, loss=True)


def test_thousands_of_levels_against_the_classical_posterior():
    """In a balanced design, the two mean squares over their expectations are independent and χ²."""
    rng, levels, size = np.random.default_rng(2), 2000, 3
    y = rng.normal(rng.normal(0, 0.7, (levels, 1)), size=(levels, size))
    found = fit(y.ravel(), "1 + (1 | a)", {"a": np.repeat(np.arange(levels), size)}, "bayes")
    gaps, count = y.mean(axis=1) - y.mean(), 400_000
    noise = size * y.var(axis=1).sum() / rng.chisquare(levels * (size - 1), count)
    spread = gaps @ gaps / rng.chisquare(levels - 1, count)
    between = spread - noise / size
    shares, chosen = between / spread, gaps > 0.5
    variances = shares * noise / size * chosen.sum() + (shares * chosen.sum()) ** 2 * spread / levels
    draws = rng.normal(shares * gaps[chosen].sum(), np.sqrt(variances))

    assert len(found.weights) == 3
    total = found.posterior().total(chosen)
    np.testing.assert_allclose(
        np.ravel(total.interval()), np.quantile(draws, [0.025, 0.975]), atol=0.1 * draws.std()
    )
    np.testing.assert_allclose(total.sd, draws.std(), 0.02)
    np.testing.assert_allclose(found.effects["a"][:, 0], shares.mean() * gaps, 2e-3)
    _, covariances, noises, _ = found.variance_draws()
    np.testing.assert_allclose([covariances["a"].std(), noises.std()], [between.std(), noise.std()], 0.03)


@pytest.mark.end_to_end
@pytest.mark.parametrize("formula", ["1 + (1 | a)", "1 + (1 | a) + (1 | b)"])
def test_a_trace_chooses_the_same_nodes(x64, monkeypatch, formula):
    monkeypatch.setattr(Pattern, "is_cheap", "b" not in formula)
    rng, a, b = np.random.default_rng(0), np.arange(3000) // 3, np.arange(3000) % 20
    y = rng.normal(rng.normal(size=1000)[a] + 0.3 * rng.normal(size=20)[b])

    def sds(y):
        return fit(y, formula, {"a": a, "b": b}, "bayes").effect_sds["a"]

    np.testing.assert_allclose(jax.jit(sds)(y), sds(y), 1e-6)
