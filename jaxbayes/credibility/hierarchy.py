"""Credibility for scalar means: Jewell's hierarchy, and the models that are special cases of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.loops import cond, select
from jaxbayes.core.precision import ArrayLike, as_array, uncompiled
from jaxbayes.core.programs import jit_on_device, static_in
from jaxbayes.core.records import Node, describe, integers, static
from jaxbayes.core.rules import Rule, enforce, finite, measurement, non_negative
from jaxbayes.core.status import Status, flag
from jaxbayes.credibility.between import METHODS, Between, Level
from jaxbayes.credibility.boundary import require_broadcast, require_choice
from jaxbayes.credibility.experience import Averages, Experience
from jaxbayes.credibility.grouping import ALL, Grouping, integer_labels, match_nodes, number_nodes
from jaxbayes.credibility.premiums import PlugIn, Premiums, settled
from jaxbayes.credibility.uncertainty import Adjusted
from jaxbayes.inference.predictor import nan_if_invalid
from jaxbayes.numerics.elementary import ratio
lazy from jaxbayes.credibility import totals
lazy from jaxbayes.decisions import Total

MAX_LEVELS = 16


class _Indices(Node):
    """One vector of integers per level, which the precision rule must leave as integers."""

    levels: tuple[jax.Array, ...] = integers()


class CredibilityFit(Node):
    """Structure parameters, with the premiums that follow from them.

    Attributes:
        collective_mse: the mean squared error of `collective_mean`.
        tariff: the known prior means, if they were given.
        status: the fit's `Status` flags.
        method: the estimator of the variances.

    Example:
        >>> fit = credibility.buhlmann([[1, 3], [5, 7], [9, 11]])
        >>> print(fit.collective_mean, fit.within, fit.between)
        6.0 2.0 15.0
        >>> fit.apply([[22, 22]]).mean.round(3)
        array([21.])
    """

    collective_mean: jax.Array
    """The credibility-weighted mean of all groups. With a tariff, the tariff's weighted mean."""
    collective_mse: jax.Array
    within: jax.Array
    """The variance of a value with unit weight around its group's mean."""
    variances: jax.Array
    """Each level's variance around the level above, top first. The groups' comes last."""
    untruncated: jax.Array
    """The moment estimates of `variances`, before negative ones are set to zero."""
    adjusted: Adjusted
    """What the sd and intervals come from. Its `between` has each level's variance."""
    levels: tuple[Premiums, ...]
    """For each level, top first, the premium of the node that each group belongs to."""
    tariff: jax.Array | None
    nest: tuple[jax.Array, ...] = integers()
    status: jax.Array = integers()
    method: str = static()

    documented = (
        "adjusted apply batch_shape between collective_mean collective_mse levels method posterior status "
        "tariff total untruncated variances within"
    )

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of a batch of fits that `vmap` returned, and () for one fit."""
        return np.shape(self.status)

    @property
    def between(self) -> jax.Array:
        """The variance of a group's mean around its parent's."""
        return self.variances[..., -1]

    def posterior(self) -> Premiums:
        """The premiums of the groups that were fitted."""
        return self.levels[-1]

    def total(self, weights: ArrayLike = 1.0) -> Total:
        """The distribution of Σ wᵢ θᵢ over the fitted groups, with the errors that their parents share."""
        return totals.of_hierarchy(self.levels, number_nodes(self.nest), weights)

    def apply(
        self,
        value: ArrayLike,
        weight: ArrayLike = 1.0,
        *,
        nest: Sequence[ArrayLike] = (),
        group: ArrayLike | None = None,
        groups: int | None = None,
        tariff: ArrayLike | None = None,
    ) -> Premiums:
        """The premiums of other groups, with the variances and the parents' premiums frozen.

        A group without data gets its parent's premium, and so does a parent that the fit never saw.
        """
        rows = Experience.of(value, weight, group, groups)
        labels = _checked_nest(nest, rows.group_count)
        if len(labels) != len(self.nest):
            raise ValueError(f"nest must have {len(self.nest)} levels like the fit's, but has {len(labels)}")
        if (tariff is None) != (self.tariff is None):
            raise ValueError("give a tariff if, and only if, the fit had one")
        given = _checked_tariff(tariff, rows.group_count)
        return rows.estimate(_apply, self, _Indices(match_nodes(self.nest, labels)), given)

    def __repr__(self) -> str:
        names = ("collective_mean", "within", "variances", "method", "status")
        return describe("CredibilityFit", {name: getattr(self, name) for name in names})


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
    labels = _checked_nest(nest, rows.group_count)
    if within is not None:
        require_broadcast("within", np.shape(within), ())
        enforce(non_negative("within", as_array(within)))
    given = _checked_tariff(tariff, rows.group_count), within
    fit = rows.estimate(_fit, _Indices(number_nodes(labels)), *given, method=method)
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
    estimate, variance, least = as_array(estimate), as_array(variance), 4 if target is None else 3
    if np.ndim(estimate) != 1 or np.size(estimate) < least:
        raise ValueError(f"estimate must be a vector of {least} or more, but has shape {np.shape(estimate)}")
    require_broadcast("variance", np.shape(variance), np.shape(estimate))
    enforce(*_stein_rules(estimate, variance))
    return _james_stein(estimate, variance, _checked_tariff(target, np.size(estimate), "target"))


def _checked_nest(nest: Sequence[ArrayLike], groups: int) -> tuple[Any, ...]:
    if len(nest) > MAX_LEVELS or any(np.ndim(labels) == 0 for labels in nest):
        raise ValueError(f"nest must be a list of at most {MAX_LEVELS} levels, each with a label per group")
    levels = tuple(integer_labels("each level of nest", labels) for labels in nest)
    for labels in levels:
        if len(labels) != groups:
            raise ValueError(f"nest needs a label for each of the {groups} groups, but has {len(labels)}")
    return levels


def _checked_tariff(tariff: ArrayLike | None, groups: int, argument: str = "tariff") -> Any:
    if tariff is None:
        return None
    require_broadcast(argument, np.shape(tariff), (groups,))
    enforce(finite(argument, as_array(tariff)))
    return as_array(tariff)


def _stein_rules(estimate: Any, variance: Any) -> list[Rule]:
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
    rows: Experience, nodes: _Indices, tariff: jax.Array | None, within: jax.Array | None, method: str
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


@static_in(jit_on_device, "method", "lost_df")
def _fit_averages(
    averages: Averages,
    nodes: tuple[jax.Array, ...],
    tariff: jax.Array | None,
    known_within: jax.Array | None,
    method: str,
    lost_df: int = 0,
) -> CredibilityFit:
    """Work upwards for the variances, then downwards for the premiums; and again under adjusted variances.

    Every level has one slot per group, and a node has that of its first group.
    """
    origin, value = averages.origin[None], averages.mean
    if tariff is not None:
        origin, value = xp.atleast_1d(tariff), (averages.origin - tariff) + value
    parents = [ALL, *(Grouping(index, len(value)) for index in nodes)]
    df = xp.maximum(averages.rows - 1, 0).sum(dtype=np.int32).astype(value.dtype)
    invalid = xp.isnan(averages.squares) | ~xp.isfinite(origin).all()
    level = Level(value, averages.weight, df, parents[-1], tariff is not None and not nodes)
    if known_within is None:
        # Without a repeated row, noise cannot be told from real differences. Call it all noise.
        separable, within_df = df > 0, xp.maximum(df, 1)
        within = cond(separable, lambda: ratio(averages.squares, df, 0), level.scatter)
    else:
        separable, within, within_df = xp.asarray(True), known_within, xp.full_like(df, np.inf)
        invalid = invalid | non_negative("within", within).broken

    classical: list[_Step] = []
    adjusted: list[_Step] = []
    estimates: list[Between] = []
    below = raised = value, averages.weight, within
    exposure, dfs = averages.weight, [within_df]
    for grouping in reversed(parents):
        centred = tariff is not None and grouping.index is None
        level = Level(*below, grouping, centred)
        between = level.between(method, dfs[0], lost_df)
        if not estimates:
            kept = {name: getattr(between, name) for name in ("variance", "untruncated", "identified")}
            between = between._replace(**select(separable, kept, jax.tree.map(xp.zeros_like, kept)))
        estimates, dfs = [between, *estimates], [between.df, *dfs]
        classical.insert(0, _Step(level, between.variance, exposure))
        adjusted.insert(0, _Step(Level(*raised, grouping, centred), between.adjusted, exposure))
        below, raised = (step.level.upwards(step.between) for step in (classical[0], adjusted[0]))
        exposure = grouping.total(exposure)

    found = jax.tree.map(lambda *x: xp.stack(x), *estimates)
    status = settled(
        flag(invalid, Status.INVALID)
        | flag(exposure[0] == 0, Status.NO_DATA)
        | flag(~found.identified.all(), Status.UNIDENTIFIED)
        | flag((found.variance == 0).any(), Status.BOUNDARY)
    )

    def descend(top: tuple[jax.Array, ...], steps: list[_Step]) -> tuple[Any, Any, list[PlugIn]]:
        """The collective mean, its error, and each level's premiums."""
        mean, weight, noise = top
        if tariff is None:
            collective, mse = origin[0] + mean[0], ratio(noise, weight, 0)
        else:
            collective = ratio(xp.sum(averages.weight * origin), exposure[0], 0)
            mean = mse = xp.zeros_like(mean)
        return collective, mse[0], _descend(steps, nodes, origin, mean, mse, status)

    mean, mse, plain = descend(below, classical)
    wider_mean, wider_mse, widened = descend(raised, adjusted)
    nonnegative = averages.nonnegative
    levels = tuple(
        Premiums.of(*pair, dfs[depth][None], dfs[depth + 1][None], nonnegative[None])
        for depth, pair in enumerate(zip(plain, widened, strict=True))
    )
    uncertain = Adjusted(wider_mean, wider_mse, found.adjusted, found.df, within_df, nonnegative)
    structure = nan_if_invalid(status, (mean, mse, within, found.variance, found.untruncated, uncertain))
    return CredibilityFit(*structure, levels, None if tariff is None else origin, (), status, method)


class _Step(NamedTuple):
    """A level, with the variance between its nodes and each node's total weight."""

    level: Level
    between: jax.Array
    exposure: jax.Array


def _descend(
    steps: list[_Step],
    nodes: tuple[jax.Array, ...],
    origin: jax.Array,
    mean: jax.Array,
    mse: jax.Array,
    status: jax.Array,
) -> list[PlugIn]:
    """Each level's premiums, from the collective mean downwards. The groups' await `_with_data`."""
    levels = []
    for (level, between, exposure), members in zip(steps[:-1], nodes, strict=True):
        inherited = level.parents.spread(mean), level.parents.spread(mse), between[None], status[None]
        own = PlugIn(level.value, exposure, level.noise * ratio(exposure, level.weight, 0), *inherited)
        mean, mse = own.mean, own.mse
        own = jax.tree.map(lambda x, members=members: x[members] if len(x) > 1 else x, own)
        levels.append(own.replace(average=origin + own.average, complement=origin + own.complement))
    level, between, _ = steps[-1]
    inherited = origin + level.parents.spread(mean), level.parents.spread(mse), between[None], status[None]
    later: Any = None
    return [*levels, PlugIn(later, later, level.noise[None], *inherited)]


@jit_on_device
def _apply(rows: Experience, fit: CredibilityFit, matches: _Indices, tariff: jax.Array | None) -> Premiums:
    averages, adjusted = rows.averages(), fit.adjusted
    own = averages.origin + averages.mean, averages.weight, fit.within[None]

    def under(mean: jax.Array, mse: jax.Array, variances: jax.Array, levels: Sequence[PlugIn]) -> PlugIn:
        mean = mean[None] if tariff is None else xp.atleast_1d(tariff)
        mse, between = mse[None], xp.zeros_like(mse)[None]
        for depth, match in enumerate(matches.levels):
            level, known = levels[depth], match >= 0
            premium = level.mean[match]
            if tariff is not None and fit.tariff is not None:
                premium = tariff + (level.mean - fit.tariff)[match]
            mean, mse = xp.where(known, premium, mean), xp.where(known, level.mse[match], mse)
            # The unknown effect of an unseen parent is one more way in which the group can differ.
            between = xp.where(known, 0, between + variances[depth])
        flags = fit.status | flag(averages.invalid | ~xp.isfinite(mean), Status.INVALID)
        return PlugIn(*own, mean, mse, between + variances[-1], flags)

    df = adjusted.between_df[-1:]
    for depth, match in enumerate(matches.levels):
        df = xp.where(match >= 0, df, xp.minimum(df, adjusted.between_df[depth]))
    return Premiums.of(
        under(fit.collective_mean, fit.collective_mse, fit.variances, fit.levels),
        under(adjusted.mean, adjusted.mse, adjusted.between, [level.adjusted for level in fit.levels]),
        df,
        adjusted.within_df[None],
        adjusted.nonnegative[None],
    )
