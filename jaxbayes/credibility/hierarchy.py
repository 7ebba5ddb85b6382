"""Credibility for scalar means: Jewell's hierarchy, and the models that are special cases of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.loops import cond, select
from jaxbayes.core.precision import ArrayLike, as_array, uncompiled
from jaxbayes.core.programs import jit_on_device, static_in
from jaxbayes.core.rules import Rule, enforce, measurement, non_negative
from jaxbayes.core.status import Status, flag
from jaxbayes.credibility.between import METHODS, Between, Level
from jaxbayes.credibility.boundary import require_broadcast, require_choice
from jaxbayes.credibility.experience import Averages, Experience
from jaxbayes.credibility.grouping import ALL, Grouping, number_nodes
from jaxbayes.credibility.premiums import PlugIn, Premiums, settled
from jaxbayes.credibility.scalar import CredibilityFit, Indices, checked_nest, checked_tariff
from jaxbayes.credibility.uncertainty import Adjusted
from jaxbayes.inference.predictor import nan_if_invalid
from jaxbayes.numerics.elementary import ratio


def hierarchical(
    value: ArrayLike,
    weight: ArrayLike = 1.0,
    *,
    nest: Sequence[ArrayLike] = (),
    group: ArrayLike | None = None,
    groups: int | None = None,
    method: str = "unbiased",
    tariff: ArrayLike | None = None,
    within: ArrayLike | None = None,
) -> CredibilityFit:
    """Jewell's model: each node's mean varies around its parent's, to any depth.

    Args:
        value: a panel of shape (groups, periods), or long rows. NaN marks an absent row.
        weight: a value's variance is `within / weight`. A row of weight zero is absent.
        nest: for each level above the groups, top first, an integer label for each group. A label
            that recurs under two parents names two nodes.
        group: for long rows, each row's group, numbered from zero.
        groups: how many groups there are. It is needed only if `group` is traced.
        method: `unbiased` (Bühlmann and Gisler) averages the parents' truncated estimates,
            `ohlsson` pools them first, and `iterative` solves the pseudo-estimator's equation.
        tariff: a known prior mean, for all groups or for each, in place of the collective mean.
        within: a known within variance, such as the claim frequency for Poisson counts.

    Example:
        >>> fit = credibility.hierarchical([[1, 3], [5, 7], [19, 21], [23, 25]], nest=[[0, 0, 1, 1]])
        >>> fit.variances.round(2), fit.posterior().mean.round(2)
        (array([158.,   7.]), array([ 2.28,  5.78, 20.22, 23.72]))
    """
    require_choice("method", method, METHODS)
    rows = Experience.of(value, weight, group, groups)
    labels = checked_nest(nest, rows.group_count)
    if within is not None:
        require_broadcast("within", np.shape(within), ())
        enforce(non_negative("within", as_array(within)))
    given = checked_tariff(tariff, rows.group_count), within
    fit = rows.estimate(_fit, Indices(number_nodes(labels)), *given, method=method)
    return fit.replace(nest=labels)


def buhlmann_straub(
    value: ArrayLike,
    weight: ArrayLike = 1.0,
    *,
    group: ArrayLike | None = None,
    groups: int | None = None,
    method: str = "unbiased",
    tariff: ArrayLike | None = None,
    within: ArrayLike | None = None,
) -> CredibilityFit:
    """The Bühlmann-Straub model: `hierarchical` with no level above the groups.

    Args:
        value, weight, group, groups, method, tariff, within: as in `hierarchical`.

    Example:
        >>> fit = credibility.buhlmann_straub([[1, 3], [5, 7], [9, 11]], [[1, 1], [1, 1], [2, 2]])
        >>> print(f"{fit.within:.2f} {fit.between:.2f}", fit.posterior().mean.round(2))
        2.67 16.53 [2.3  6.   9.85]
    """
    return hierarchical(
        value, weight, group=group, groups=groups, method=method, tariff=tariff, within=within
    )


def buhlmann(
    value: ArrayLike, *, group: ArrayLike | None = None, groups: int | None = None
) -> CredibilityFit:
    """Bühlmann's model: `buhlmann_straub` with equal weights.

    Args:
        value, group, groups: as in `hierarchical`.

    Example:
        >>> credibility.buhlmann([[1, 3], [5, 7], [9, 11]]).posterior().mean.round(2)
        array([2.25, 6.  , 9.75])
    """
    return hierarchical(value, group=group, groups=groups)


def james_stein(
    estimate: ArrayLike, variance: ArrayLike = 1.0, *, target: ArrayLike | None = None
) -> CredibilityFit:
    """The positive-part James-Stein estimator.

    With k equal variances v, Z = max(0, 1 - (k - 3) v / Σ(x - x̄)²), or k - 2 with a target. With
    unequal ones, the between variance a solves Σ(x - x̄)² / (a + v) = k - 3.

    Args:
        estimate: one for each group.
        variance: of each estimate, which is known.
        target: a known value to shrink towards, in place of the grand mean.

    Example:
        >>> credibility.james_stein([-3, -1, 1, 3], 5).posterior().mean
        array([-2.25, -0.75,  0.75,  2.25])
    """
    values, variances, least = as_array(estimate), as_array(variance), 4 if target is None else 3
    if np.ndim(values) != 1 or np.size(values) < least:
        raise ValueError(f"estimate must be a vector of {least} or more, but has shape {np.shape(values)}")
    require_broadcast("variance", np.shape(variances), np.shape(values))
    enforce(*_stein_rules(values, variances))
    return _james_stein(values, variances, checked_tariff(target, np.size(values), "target"))


def _stein_rules(estimate: jax.Array, variance: jax.Array) -> list[Rule]:
    return [measurement("estimate", estimate), Rule("variance", "be non-negative", variance, variance < 0)]


@uncompiled
def _james_stein(estimate: jax.Array, variance: jax.Array, target: jax.Array | None) -> CredibilityFit:
    first, second = _stein_rules(estimate, variance)
    broken, present = first.broken | second.broken, xp.isfinite(estimate) & (variance < np.inf)
    value = xp.where(present, estimate, 0)
    weight = ratio(1, xp.where(present, variance, 0), 0)
    origin = xp.stop_gradient(value[weight.argmax()])
    squares = xp.where(broken.any(), np.nan, xp.zeros_like(origin))
    # A few positive estimates do not show that the true values cannot be negative.
    averages = Averages(
        origin, value - origin, weight, present.astype(np.int32), broken, squares, xp.asarray(False)
    )
    fit = _fit_averages(averages, (), target, xp.ones_like(value[0]), "iterative", lost_df=2)
    exact = present & (variance == 0)
    return _with_data(fit, value, xp.where(exact, np.inf, weight)).replace(method="james-stein")


def _fit(
    rows: Experience, nodes: Indices, tariff: jax.Array | None, within: jax.Array | None, method: str
) -> CredibilityFit:
    # Two programs, because a small workspace is reused where a large one is paged in afresh.
    averages = rows.averages()
    fit = _fit_averages(averages, nodes.levels, tariff, within, method)
    return _with_data(fit, averages.origin + averages.mean, averages.weight)


def _with_data(fit: CredibilityFit, average: jax.Array, weight: jax.Array) -> CredibilityFit:
    """Fill in the groups' own data, which a compiled program would copy for each of their uses."""
    *parents, groups = fit.levels
    own = {"average": average, "weight": weight}
    return fit.replace(levels=(*parents, groups.replace(**own, adjusted=groups.adjusted.replace(**own))))


class _Within(NamedTuple):
    """The within variance, and its degrees of freedom."""

    variance: jax.Array
    df: jax.Array
    identified: jax.Array

    @classmethod
    def of(cls, averages: Averages, groups: Level, known: jax.Array | None) -> _Within:
        df = xp.maximum(averages.rows - 1, 0).sum(dtype=np.int32).astype(averages.mean.dtype)
        if known is not None:
            return cls(known, xp.full_like(df, np.inf), xp.asarray(True))
        # Without a repeated row, noise cannot be told from real differences, so all spread counts as noise.
        variance = cond(df > 0, lambda: ratio(averages.squares, df, 0), groups.scatter)
        return cls(variance, xp.maximum(df, 1), df > 0)


class _Step(NamedTuple):
    """A level, with the variance between its nodes and each node's total weight."""

    level: Level
    between: jax.Array
    exposure: jax.Array

    def upwards(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self.level.upwards(self.between)


@static_in(jit_on_device, "method", "lost_df")
def _fit_averages(
    averages: Averages,
    nodes: tuple[jax.Array, ...],
    tariff: jax.Array | None,
    known_within: jax.Array | None,
    method: str,
    lost_df: int = 0,
) -> CredibilityFit:
    """Estimate the variances from the groups upwards, and then the premiums from the top downwards.

    Every level has one slot per group, and a node has that of its first group.
    """
    origin, value = averages.origin[None], averages.mean
    if tariff is not None:
        origin, value = xp.atleast_1d(tariff), (averages.origin - tariff) + value
    # For each level from the top: its nodes' parents, and whether their means are known.
    parents = [(ALL, tariff is not None), *((Grouping(index, len(value)), False) for index in nodes)]
    groups = Level(value, averages.weight, xp.zeros_like(averages.squares), *parents[-1])
    within = _Within.of(averages, groups, known_within)
    found, classical, adjusted = _ascend(groups, within, parents[:-1], method, lost_df)

    invalid, exposure = xp.isnan(averages.squares) | ~xp.isfinite(origin).all(), averages.weight.sum()
    if known_within is not None:
        invalid = invalid | non_negative("within", known_within).broken
    status = settled(
        flag(invalid, Status.INVALID)
        | flag(exposure == 0, Status.NO_DATA)
        | flag(~found.identified.all(), Status.UNIDENTIFIED)
        | flag((found.variance == 0).any(), Status.BOUNDARY)
    )

    def descend(steps: list[_Step]) -> tuple[jax.Array, jax.Array, list[PlugIn]]:
        """The collective mean, its error, and each level's premiums."""
        if tariff is None:
            mean, weight, noise = steps[0].upwards()
            collective, mse = origin[0] + mean[0], ratio(noise, weight, 0)
        else:
            collective = ratio(xp.sum(averages.weight * origin), exposure, 0)
            mean = mse = xp.zeros_like(exposure)[None]
        return collective, mse[0], _descend(steps, nodes, origin, mean, mse, status)

    mean, mse, plain = descend(classical)
    wider_mean, wider_mse, widened = descend(adjusted)
    dfs, nonnegative = [*found.df, within.df], averages.nonnegative
    levels = tuple(
        Premiums.of(*pair, dfs[depth][None], dfs[depth + 1][None], nonnegative[None])
        for depth, pair in enumerate(zip(plain, widened, strict=True))
    )
    uncertain = Adjusted(wider_mean, wider_mse, found.adjusted, found.df, within.df, nonnegative)
    variances = within.variance, found.variance, found.untruncated
    structure = nan_if_invalid(status, (mean, mse, *variances, uncertain))
    return CredibilityFit(*structure, levels, None if tariff is None else origin, (), status, method)


def _ascend(
    groups: Level, within: _Within, above: list[tuple[Grouping, bool]], method: str, lost_df: int
) -> tuple[Between, list[_Step], list[_Step]]:
    """Top first: the levels' estimates, and their steps under the classical and the adjusted variances."""
    level = groups._replace(noise=within.variance)
    between = level.between(method, within.df, lost_df)
    kept = {name: getattr(between, name) for name in ("variance", "untruncated", "identified")}
    estimates = [between._replace(**select(within.identified, kept, jax.tree.map(xp.zeros_like, kept)))]
    classical = [_Step(level, estimates[0].variance, level.weight)]
    adjusted = [_Step(level, between.adjusted, level.weight)]
    for parents in reversed(above):
        exposure = level.parents.total(classical[0].exposure)
        level = Level(*classical[0].upwards(), *parents)
        estimates.insert(0, level.between(method, estimates[0].df, lost_df))
        classical.insert(0, _Step(level, estimates[0].variance, exposure))
        adjusted.insert(0, _Step(Level(*adjusted[0].upwards(), *parents), estimates[0].adjusted, exposure))
    return jax.tree.map(lambda *x: xp.stack(x), *estimates), classical, adjusted


def _descend(
    steps: list[_Step],
    nodes: tuple[jax.Array, ...],
    origin: jax.Array,
    mean: jax.Array,
    mse: jax.Array,
    status: jax.Array,
) -> list[PlugIn]:
    """Each level's premiums, from the top downwards. `_with_data` fills in the groups' own data."""
    levels = []
    for (level, between, exposure), members in zip(steps[:-1], nodes, strict=True):
        inherited = level.parents.spread(mean), level.parents.spread(mse), between[None], status[None]
        own = PlugIn(level.value, exposure, level.noise * ratio(exposure, level.weight, 0), *inherited)
        mean, mse = own.mean, own.mse
        own = jax.tree.map(lambda x, members=members: x[members] if len(x) > 1 else x, own)
        levels.append(own.replace(average=origin + own.average, complement=origin + own.complement))
    level, between, _ = steps[-1]
    inherited = origin + level.parents.spread(mean), level.parents.spread(mse), between[None], status[None]
    unset: Any = None
    return [*levels, PlugIn(unset, unset, level.noise[None], *inherited)]
