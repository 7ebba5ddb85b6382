"""The uncertainty of estimated variances, and the intervals that include it.

A premium stays the classical one. Its error is measured under a second fit, whose between variances
are raised by their own uncertainty: sd² = that fit's MSE + (that fit's premium - the premium)².
"""

from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.kernels import rowwise
from jaxbayes.core.precision import ArrayLike, as_array, public
from jaxbayes.core.records import Node, describe, integers
from jaxbayes.core.rules import Rule, enforce
from jaxbayes.credibility.boundary import require_broadcast
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.tails import ndtri

REWEIGHTINGS = 2
"""How often the moment estimate is taken again, with each group weighted by its precision."""


class Adjusted(Node):
    """Structure parameters under which errors are measured."""

    mean: jax.Array
    mse: jax.Array
    between: jax.Array
    """A + S (S + A)⁻¹ S, for a moment estimate A with the `standard_error` S. It is S where A is zero."""
    between_df: jax.Array
    within_df: jax.Array
    """Infinite if the within variance is known."""
    nonnegative: jax.Array = integers()
    """Whether the fit saw no negative value."""


def standard_error(between: jax.Array, noise: jax.Array, df: jax.Array, noise_df: jax.Array) -> jax.Array:
    """That of the moment estimate of `between`, from groups whose own estimates have this typical noise."""
    return xp.sqrt(2 / df) * between + xp.sqrt(2 / df + 2 / noise_df) * noise


def blended_df(credibility: jax.Array, between_df: jax.Array, noise_df: jax.Array) -> jax.Array:
    """The degrees of freedom of an sd: 1 / df = (1 - Z²) / between_df + Z² / noise_df."""
    return ratio(1, (1 - credibility**2) / between_df + credibility**2 / noise_df, np.inf)


class CredibilityEstimates(Node):
    """Base of results that have a `mean`, an `sd` with its `df`, and a flag `nonnegative`."""

    documented = "df interval mean plugin_sd prior_mean raw sd"

    def interval(self: Any, level: ArrayLike = 0.95, *, nonnegative: bool | None = None) -> tuple[Any, Any]:
        """The ends of a Student t interval, which is shifted to lie above zero if `nonnegative`.

        By default it is shifted if the fit saw no negative value.
        """
        level = as_array(level)
        require_broadcast("level", np.shape(level), np.shape(self.mean))
        enforce(Rule("level", "lie between 0 and 1", level, ((level > 0) & (level < 1)) ^ True))
        shifted = self.nonnegative if nonnegative is None else nonnegative
        return _interval(self.mean, self.sd, self.df, shifted, level)

    def __repr__(self: Any) -> str:
        return describe(type(self).__name__, {"mean": self.mean, "sd": self.sd})


@public
def _interval(mean: Any, sd: Any, df: Any, nonnegative: Any, level: Any) -> tuple[jax.Array, jax.Array]:
    return _ends(mean, sd, df, nonnegative, -ndtri((1 - level) / 2))


@rowwise
def _ends(mean: Any, sd: Any, df: Any, nonnegative: Any, z: Any) -> tuple[jax.Array, jax.Array]:
    reach = _student(z, 1 / df) * sd
    # This follows the lower end of a gamma with the same mean and sd, whose width is nearly the same.
    relative = xp.minimum(ratio(reach, mean, 0), 20)
    lower = xp.maximum(mean, 0) * xp.exp(-relative * (1 + relative / 4 + relative**2 / 12))
    # An interval that lies wholly below zero refutes the flag.
    shifted = (nonnegative > 0) & (mean + reach > 0)
    return xp.where(shifted, lower, mean - reach), xp.where(shifted, lower + 2 * reach, mean + reach)


def _student(z: jax.Array, inverse_df: jax.Array) -> jax.Array:
    """The t quantile from the normal one, by Wallace's z = (8df + 1) / (8df + 3) √(df log(1 + t² / df))."""
    z = z * ((8 + 3 * inverse_df) / (8 + inverse_df))
    exponent = z**2 * inverse_df
    return z * xp.sqrt(ratio(xp.expm1(exponent), exponent, 1))
