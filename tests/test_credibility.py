"""Structure parameters for scalar means: Bühlmann-Straub, hierarchies and James-Stein."""

from collections import defaultdict
from fractions import Fraction

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import load
from scipy import optimize

from jaxbayes import Status, credibility

METHODS = ("unbiased", "ohlsson", "iterative")
GROUPS, PERIODS = 24, 5
# Both labels recur under each parent, and the last region has one sector with one group.
NEST = [np.repeat([7, 3, 5, 9], [8, 8, 7, 1]), np.tile([0, 1, 2, 0], 6)]


def panel(case):
    return case.columns["value"].reshape(5, 12), case.columns["weight"].reshape(5, 12)


def portfolio(seed, origin=0.0):
    """Unbalanced, with weights over seven orders of magnitude, and groups of one row and of none."""
    rng = np.random.default_rng(seed)
    weight = 10 ** rng.uniform(-3, 4, (GROUPS, PERIODS)) * (rng.random((GROUPS, PERIODS)) < 0.7)
    weight[1], weight[2] = 0, [0, 0, 3, 0, 0]
    means = 2 * rng.normal(size=10)[NEST[0]] + rng.normal(size=(10, 3))[tuple(NEST)] + rng.normal(size=GROUPS)
    return origin + means[:, None] + rng.normal(size=weight.shape) / np.sqrt(weight + 1e-3), weight


def oracle(value, weight, nest, method):
    """The textbook recursion in exact fractions: the within variance, the variances and the premiums."""
    nodes, squares, df = {}, 0, 0
    for group, rows in enumerate(zip(value, weight, strict=True)):
        rows = [(Fraction(x), Fraction(w)) for x, w in zip(*rows, strict=True) if w > 0]
        if rows:
            total = sum(w for _, w in rows)
            mean = sum(w * x for x, w in rows) / total
            squares, df = squares + sum(w * (x - mean) ** 2 for x, w in rows), df + len(rows) - 1
            nodes[(*(level[group] for level in nest), group)] = mean, total
    within = Fraction(float(squares / df))
    nodes = {path: (mean, within / total) for path, (mean, total) in nodes.items()}

    def pool(children, b):
        precision = sum(1 / (b + v) for _, v in children)
        mean = sum(x / (b + v) for x, v in children) / precision
        return mean, 1 / precision, sum((x - mean) ** 2 / (b + v) for x, v in children)

    variances, credibilities = [], {}
    for _ in range(len(nest) + 1):
        families = defaultdict(list)
        for path, node in nodes.items():
            families[path[:-1]].append(node)
        real = [children for children in families.values() if len(children) > 1]
        excess = [pool(c, 0)[2] - (len(c) - 1) for c in real]
        sizes = [1 / pool(c, 0)[1] - pool(c, 0)[1] * sum(1 / v**2 for _, v in c) for c in real]
        b = max(0, sum(excess) / sum(sizes))
        if method == "unbiased":
            b = sum(max(0, n / c) for n, c in zip(excess, sizes, strict=True)) / len(real)
        elif method == "iterative" and b > 0:

            def equation(b, real=real):
                return float(sum(pool(c, Fraction(b))[2] - (len(c) - 1) for c in real))

            b = optimize.brentq(equation, 0, 1e4, xtol=1e-300, rtol=1e-15)
        b = Fraction(float(b))
        variances.insert(0, float(b))
        credibilities |= {path: (x, b / (b + v)) for path, (x, v) in nodes.items()}
        nodes = {path: (pool(c, b)[0], Fraction(float(pool(c, b)[1]))) for path, c in families.items()}

    def premium(path):
        if not path:
            return nodes[()][0]
        x, z = credibilities.get(path, (0, 0))
        return (1 - z) * premium(path[:-1]) + z * x

    paths = [(*(level[group] for level in nest), group) for group in range(len(value))]
    return float(within), variances, [float(premium(path)) for path in paths]


@pytest.mark.parametrize("method", ["unbiased", "iterative"])
@pytest.mark.parametrize("name", ["buhlmann_hachemeister", "buhlmann_straub_hachemeister"])
def test_the_buhlmann_straub_cases(name, method):
    case = load(name)
    fit = credibility.buhlmann_straub(*panel(case), method=method)
    expected, premiums = case.values[method], fit.posterior()
    case.check(fit.within, case.values["within_variance"])
    case.check(fit.between, expected["between_variance"])
    case.check(fit.untruncated, case.values["unbiased"]["between_variance_untruncated"])
    case.check(fit.collective_mean, expected["collective_mean"])
    case.check(premiums.raw, case.values["group_mean"])
    case.check(premiums.weight, case.values["weight"])
    case.check(premiums.credibility, expected["credibility"])
    case.check(premiums.mean, expected["premium"])
    case.check(premiums.mse_known_mean, expected["mse_known_mean"])
    case.check(premiums.plugin_sd**2, expected["mse_estimated_mean"])


def test_buhlmann_has_equal_weights():
    case = load("buhlmann_hachemeister")
    case.check(credibility.buhlmann(panel(case)[0]).posterior().mean, case.values["unbiased"]["premium"])


@pytest.mark.parametrize("method", METHODS)
def test_the_hierarchical_case(method):
    case = load("hierarchical_hachemeister")
    sector = case.columns["sector"][::12].astype(int)
    fit = credibility.hierarchical(*panel(case), nest=[sector], method=method)
    expected = case.values[method.replace("unbiased", "buhlmann_gisler")]
    case.check(fit.collective_mean, expected["collective_mean"])
    for depth, (name, node) in enumerate([("sector", sector - 1), ("group", slice(None))]):
        case.check(fit.variances[depth], expected["variance"][name])
        case.check(fit.levels[depth].credibility, np.array(expected["credibility"][name])[node])
        case.check(fit.levels[depth].mean, np.array(expected["premium"][name])[node])


@pytest.mark.parametrize("scale", ["arcsine", "raw"])
def test_the_james_stein_case(scale):
    case = load("james_stein_efron_morris")
    expected = case.values[scale]
    fit = credibility.james_stein(expected["x"], expected["sampling_variance"])
    case.check(fit.collective_mean, expected["grand_mean"])
    case.check(fit.posterior().credibility, np.full(18, expected["credibility"]))
    case.check(fit.posterior().mean, expected["estimate"])


def test_james_stein_towards_a_target_with_exact_and_absent_rows():
    estimate, variance = [4, -2, 1, 7, 9, np.nan], [2, 2, 2, 2, 0, 2]
    premiums = credibility.james_stein(estimate, variance, target=1).posterior()
    share = 1 - (4 - 2) * 2 / (9 + 9 + 0 + 36)
    np.testing.assert_allclose(premiums.mean, [1 + 3 * share, 1 - 3 * share, 1, 1 + 6 * share, 9, 1])
    assert premiums.status.tolist() == [0, 0, 0, 0, Status.EXACT, Status.NO_DATA]
    assert premiums.sd[4] == 0


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("seed", "origin"), [(0, 0), (1, 0), (2, 1e9), (3, 1e9)])
def test_three_levels_of_hard_data_against_exact_arithmetic(method, seed, origin):
    value, weight = portfolio(seed, origin)
    fit = credibility.hierarchical(value, weight, nest=NEST, method=method)
    within, variances, premiums = oracle(value, weight, NEST, method)
    np.testing.assert_allclose([fit.within, *fit.variances], [within, *variances], rtol=1e-10)
    np.testing.assert_allclose(fit.posterior().mean, premiums, rtol=3e-16, atol=1e-10)


def test_one_group_with_nearly_all_the_weight():
    value, weight = portfolio(0)
    weight[0] *= 1e12
    value[0] = 1
    expected = oracle(value, weight, [], "unbiased")[1]
    np.testing.assert_allclose(credibility.buhlmann_straub(value, weight).variances, expected, rtol=1e-12)


def test_shuffled_long_rows_give_the_panels_answer():
    value, weight = portfolio(4, 1e9)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(weight))
    long = credibility.hierarchical(value.flat[rows], weight.flat[rows], group=rows // PERIODS, nest=NEST)
    wide = credibility.hierarchical(np.where(weight > 0, value, np.nan), weight + (weight == 0), nest=NEST)
    chex.assert_trees_all_close(long.levels, wide.levels, rtol=1e-12)


@pytest.mark.parametrize("spread", [1, 1e6])
def test_a_long_panel_that_starts_with_empty_groups(spread):
    rng = np.random.default_rng(0)
    value = rng.normal(size=(300, 20)) + spread * rng.normal(size=(300, 1))
    fit = credibility.buhlmann(np.vstack([np.full((100, 20), np.nan), value]))
    within = value.var(axis=1, ddof=1).mean()
    np.testing.assert_allclose(
        [fit.within, fit.between], [within, value.mean(1).var(ddof=1) - within / 20], rtol=1e-9
    )
    np.testing.assert_allclose(fit.posterior().raw[100:], value.mean(axis=1), atol=1e-14 * spread)


@given(st.integers(0, 1000), st.sampled_from([1e-8, 1, 1e8]), st.sampled_from([1e-8, 1e8]))
def test_units_do_not_matter_and_the_portfolio_stays_in_balance(seed, unit, weight_unit):
    value, weight = portfolio(seed)
    own = credibility.buhlmann_straub(value, weight).posterior()
    scaled = credibility.buhlmann_straub(unit * value, weight_unit * weight).posterior()
    np.testing.assert_allclose([scaled.mean / unit, scaled.sd / unit], [own.mean, own.sd], rtol=1e-9)
    assert np.all((own.credibility >= 0) & (own.credibility <= 1))
    assert own.weight @ own.mean == pytest.approx(np.sum(weight * value), rel=1e-9)


def test_premiums_and_errors_are_those_of_the_mixed_model():
    """With a flat prior on the collective mean, by one dense solve over the groups."""
    fit = credibility.hierarchical(*portfolio(0), nest=NEST)
    own = fit.posterior()
    region, sector = (np.equal.outer(labels, labels) for labels in NEST)
    prior = np.tensordot(fit.variances, [region, region & sector, np.eye(GROUPS)], 1)
    inverse = np.linalg.inv(prior)
    precision = inverse - np.outer(inverse.sum(0), inverse.sum(0)) / inverse.sum()
    covariance = np.linalg.inv(precision + np.diag(own.weight / fit.within))
    np.testing.assert_allclose(own.mse, np.diag(covariance), rtol=1e-9)
    np.testing.assert_allclose(own.mean, covariance @ (own.weight * np.nan_to_num(own.raw)) / fit.within)


def test_a_tariff_replaces_the_collective_mean():
    value, weight = panel(load("buhlmann_straub_hachemeister"))
    tariff = np.array([1900, 1400, 1700, 1500, 1800])
    fit = credibility.buhlmann_straub(value, weight, tariff=tariff)
    total, mean = weight.sum(axis=1), np.average(value, 1, weight)
    between = (total @ (mean - tariff) ** 2 - 5 * fit.within) / total.sum()
    share = between / (between + fit.within / total)
    np.testing.assert_allclose(fit.posterior().mean, share * mean + (1 - share) * tariff)
    np.testing.assert_allclose(fit.posterior().mse, (1 - share) * between)
    np.testing.assert_allclose(fit.apply(value, 0 * weight, tariff=tariff + 5).mean, tariff + 5)


def test_new_groups_under_frozen_parameters():
    value, weight = portfolio(0)
    fit = credibility.hierarchical(value, weight, nest=NEST)
    (region, sector, own), again = fit.levels, fit.apply(value, weight, nest=NEST)
    np.testing.assert_allclose([again.mean, again.sd], [own.mean, own.sd], rtol=1e-12)

    # A known sector, a new sector of a known region, and a new region that reuses a sector's label.
    nest = [[3, 3, 4], [1, 8, 1]]
    unseen = fit.apply(np.zeros((3, 1)), 0, nest=nest)
    np.testing.assert_allclose(unseen.mean, [sector.mean[9], region.mean[9], fit.collective_mean])
    variances = np.cumsum(fit.variances[::-1])
    np.testing.assert_allclose(
        unseen.mse, np.add(variances, [sector.mse[9], region.mse[9], fit.collective_mse])
    )
    assert np.all(unseen.status & Status.NO_DATA)
    share = variances / (variances + fit.within / 2)
    np.testing.assert_allclose(fit.apply(np.zeros((3, 1)), 2, nest=nest).mean, (1 - share) * unseen.mean)


@pytest.mark.parametrize("method", METHODS)
def test_degenerate_portfolios_are_finite_and_say_so(method):
    def fit(value, weight):
        result = credibility.hierarchical(value * np.ones((5, 12)), weight * np.ones((5, 12)), method=method)
        assert np.isfinite([result.posterior().mean, result.posterior().sd]).all()
        return result

    groups, periods = np.arange(5.0)[:, None], np.arange(12)
    alike = fit(periods + groups / 100, 1)
    assert (alike.status, alike.between) == (Status.BOUNDARY, 0)
    assert alike.untruncated == pytest.approx(2.5e-4 - 13 / 12)
    np.testing.assert_allclose(alike.posterior().mean, 5.52)
    assert fit(0.1, np.sqrt(groups + periods + 1)).status == Status.BOUNDARY
    np.testing.assert_allclose(fit(groups, 1).posterior().credibility, 1)
    assert fit(groups + periods, periods == 0).status == Status.BOUNDARY | Status.UNIDENTIFIED
    assert fit(groups + periods, groups == 0).status == Status.BOUNDARY | Status.UNIDENTIFIED
    assert fit(1, 0).status & Status.NO_DATA


def test_a_known_within_variance_serves_groups_of_one_row():
    fit = credibility.buhlmann_straub([[0], [3], [6]], within=4)
    assert (fit.status, fit.between) == (Status.OK, pytest.approx(5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": -np.eye(5, 12, 3)}, r"weight must be non-negative and finite, but row \(0, 3\) has -1"),
        ({"value": np.full((5, 12), np.inf)}, "value must be finite"),
        ({"weight": np.ones(5)}, "weight must broadcast"),
        ({"value": np.ones(5)}, "for long data, give group="),
        ({"value": np.ones(2), "group": ["a", "b"]}, "vector of integers"),
        ({"value": np.ones(2), "group": [0, -1]}, "group must lie between 0 and 0, but row 1 has -1"),
        ({"value": np.ones(2), "group": [0, 10**12]}, "groups at most"),
        ({"nest": [[1, 2]]}, "a label for each of the 5 groups"),
        ({"nest": [1, 1, 2, 2, 2]}, "list of at most"),
        ({"tariff": np.nan}, "tariff must be finite"),
        ({"method": "ml"}, "method must be one of"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        credibility.hierarchical(**{"value": np.ones((5, 12))} | arguments)


def test_a_bad_lane_spoils_only_itself_in_float32():
    value, weight = portfolio(0)
    weights = jnp.stack([jnp.asarray(weight), jnp.asarray(weight).at[3, 3].set(-1)])
    fits = jax.vmap(lambda w, nest: credibility.hierarchical(value, w, nest=nest), (0, None))(
        weights, [jnp.asarray(labels) for labels in NEST]
    )
    assert fits.posterior().mean.dtype == jnp.float32
    np.testing.assert_allclose(
        fits.posterior().mean[0], oracle(value, weight, NEST, "unbiased")[2], atol=1e-4
    )
    assert np.isnan(fits.posterior().mean[1]).all()
    assert fits.status[1] == Status.INVALID
