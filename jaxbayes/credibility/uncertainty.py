"""The uncertainty of estimated variances, and the intervals that include it.

A premium stays the classical one. Its error is measured under a second fit, whose between variances
are raised by their own uncertainty: sd² = that fit's MSE + (that fit's premium - the premium)².
"""

from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.kernels import rowwise
from jaxbayes.core.precision import ArrayLike, as_array, cached_as_is, public
from jaxbayes.core.records import Node, describe, integers
from jaxbayes.core.rules import Rule, enforce
from jaxbayes.credibility.boundary import require_broadcast
from jaxbayes.credibility.student import Student, student_score
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.tails import ndtri
lazy from jaxbayes import decisions

REWEIGHTINGS = 2
"""How often the moment estimate is taken again, with each group weighted by its precision."""


class Adjusted(Node):
    """The structure parameters, adjusted for their own uncertainty, which give the sd and the intervals."""

    mean: jax.Array
    mse: jax.Array
    between: jax.Array
    """A + S (S + A)⁻¹ S, for a moment estimate A with the `standard_error` S. It is S where A is zero."""
    between_df: jax.Array
    within_df: jax.Array
    """Infinite if the within variance is known."""
    nonnegative: jax.Array = integers()
    """Whether the fit saw no negative value."""

    documented = "between between_df mean mse nonnegative within_df"


def standard_error(between: jax.Array, noise: jax.Array, df: jax.Array, noise_df: jax.Array) -> jax.Array:
    """The standard error of the moment estimate of `between`, for groups with this typical noise."""
    return xp.sqrt(2 / df) * between + xp.sqrt(2 / df + 2 / noise_df) * noise


def blended_df(credibility: jax.Array, between_df: jax.Array, noise_df: jax.Array) -> jax.Array:
    """The degrees of freedom of an sd: 1 / df = (1 - Z²) / between_df + Z² / noise_df."""
    return ratio(1, (1 - credibility**2) / between_df + credibility**2 / noise_df, np.inf)


class CredibilityEstimates(Node):
    """Base of results that have a `mean`, an `sd` with its `df`, and a flag `nonnegative`."""

    documented = "df distribution expected_loss hits interval mean plugin_sd prior_mean ranks raw sd"

    def interval(self: Any, level: ArrayLike = 0.95, *, nonnegative: bool | None = None) -> tuple[Any, Any]:
        """The ends of a Student t interval, which is shifted to lie above zero if `nonnegative`.

        By default it is shifted if the fit saw no negative value.
        """
        level = as_array(level)
        require_broadcast("level", np.shape(level), np.shape(self.mean))
        enforce(Rule("level", "lie between 0 and 1", level, ((level > 0) & (level < 1)) ^ True))
        shifted = self.nonnegative if nonnegative is None else nonnegative
        return _interval(self.mean, self.sd, self.df, shifted, level)

    @property
    def distribution(self: Any) -> Student:
        """The t distribution behind `interval`, before any shift."""
        return Student.unchecked(loc=self.mean, scale=self.sd, df=self.df)

    @cached_as_is
    def ranks(self) -> decisions.Ranks:
        """The distribution of each group's rank, where 1 is the largest. The errors count as independent."""
        return decisions.Ranks.of(self.distribution)

    def hits(self: Any, threshold: ArrayLike | None = None, side: str = "both") -> decisions.Hits:
        """Claims that groups lie "above" or "below" a threshold, which by default is `prior_mean`."""
        return decisions.Hits.of(self.distribution, self.prior_mean if threshold is None else threshold, side)

    def expected_loss(self: Any, threshold: ArrayLike | None = None, side: str = "above") -> jax.Array:
        """E max(t - θ, 0): the cost of acting as if θ were above t. For "below" it is E max(θ - t, 0)."""
        threshold = self.prior_mean if threshold is None else threshold
        return decisions.expected_loss(self.distribution, threshold, side)

    def __repr__(self: Any) -> str:
        return describe(type(self).__name__, {"mean": self.mean, "sd": self.sd})


@public
def _interval(
    mean: jax.Array, sd: jax.Array, df: jax.Array, nonnegative: Any, level: Any
) -> tuple[jax.Array, jax.Array]:
    return _ends(mean, sd, df, nonnegative, -ndtri((1 - level) / 2))


@rowwise
def _ends(
    mean: jax.Array, sd: jax.Array, df: jax.Array, nonnegative: jax.Array, z: jax.Array
) -> tuple[jax.Array, jax.Array]:
    reach = student_score(z, 1 / df) * sd
    # This follows the lower end of a gamma with the same mean and sd, whose width is nearly the same.
    relative = xp.minimum(ratio(reach, mean, 0), 20)
    lower = xp.maximum(mean, 0) * xp.exp(-relative * (1 + relative / 4 + relative**2 / 12))
    # An interval that lies wholly below zero is left where it is.
    shifted = (nonnegative > 0) & (mean + reach > 0)
    return xp.where(shifted, lower, mean - reach), xp.where(shifted, lower + 2 * reach, mean + reach)
