"""A credibility fit of scalar means, and its premiums for new groups."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike, as_array
from jaxbayes.core.programs import jit_on_device
from jaxbayes.core.records import Node, describe, integers, static
from jaxbayes.core.rules import enforce, finite
from jaxbayes.core.status import Status, flag
from jaxbayes.credibility.boundary import require_broadcast
from jaxbayes.credibility.experience import Experience
from jaxbayes.credibility.grouping import integer_labels, match_nodes, number_nodes
from jaxbayes.credibility.premiums import PlugIn, Premiums
from jaxbayes.credibility.uncertainty import Adjusted
lazy from jaxbayes.credibility import totals
lazy from jaxbayes.decisions import Total

MAX_LEVELS = 16


class Indices(Node):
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
        labels = checked_nest(nest, rows.group_count)
        if len(labels) != len(self.nest):
            raise ValueError(f"nest must have {len(self.nest)} levels like the fit's, but has {len(labels)}")
        if (tariff is None) != (self.tariff is None):
            raise ValueError("give a tariff if, and only if, the fit had one")
        given = checked_tariff(tariff, rows.group_count)
        return rows.estimate(_apply, self, Indices(match_nodes(self.nest, labels)), given)

    def __repr__(self) -> str:
        names = ("collective_mean", "within", "variances", "method", "status")
        return describe("CredibilityFit", {name: getattr(self, name) for name in names})


def checked_nest(nest: Sequence[ArrayLike], groups: int) -> tuple[jax.Array, ...]:
    """Each level's labels, which must be one integer for each group."""
    if len(nest) > MAX_LEVELS or any(np.ndim(labels) == 0 for labels in nest):
        raise ValueError(f"nest must be a list of at most {MAX_LEVELS} levels, each with a label per group")
    levels = tuple(integer_labels("each level of nest", labels) for labels in nest)
    for labels in levels:
        if len(labels) != groups:
            raise ValueError(f"nest needs a label for each of the {groups} groups, but has {len(labels)}")
    return levels


def checked_tariff(tariff: ArrayLike | None, groups: int, argument: str = "tariff") -> jax.Array | None:
    """Known prior means, if any, which must be finite and broadcast against the groups."""
    if tariff is None:
        return None
    require_broadcast(argument, np.shape(tariff), (groups,))
    enforce(finite(argument, as_array(tariff)))
    return as_array(tariff)


@jit_on_device
def _apply(rows: Experience, fit: CredibilityFit, matches: Indices, tariff: jax.Array | None) -> Premiums:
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
