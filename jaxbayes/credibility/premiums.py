"""Credibility estimates of groups, with their errors."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.kernels import rowwise
from jaxbayes.core.precision import ArrayLike, cached, derived, public
from jaxbayes.core.records import Node, integers
from jaxbayes.core.status import Status, flag
from jaxbayes.credibility.uncertainty import CredibilityEstimates, blended_df
from jaxbayes.numerics.elementary import ratio, safe_sqrt
from jaxbayes.numerics.linear import diagonal
lazy from jaxbayes.credibility import totals
lazy from jaxbayes.decisions import Total


def _summary[T](function: Callable[[Any], T]) -> derived[T]:
    return derived(function, lambda method: public(rowwise(method)))


class PlugIn(Node):
    """One entry per group, with the variances taken as known. Summaries are computed on first use."""

    average: jax.Array
    """The group's own estimate, or zero if it has none."""
    weight: jax.Array
    """The group's total weight."""
    noise: jax.Array
    """The error variance of its own estimate, times its weight."""
    complement: jax.Array
    """What it is shrunk towards, which broadcasts against the groups."""
    complement_mse: jax.Array
    between: jax.Array
    flags: jax.Array = integers()

    @_summary
    def raw(self) -> jax.Array:
        """The group's own estimate, or NaN if it has none."""
        return self._checked(xp.where(self.weight > 0, self.average, np.nan))

    @_summary
    def prior_mean(self) -> jax.Array:
        """The parent's premium, the collective mean or the tariff."""
        return self._checked(xp.broadcast_to(self.complement, self.weight.shape))

    @_summary
    def credibility(self) -> jax.Array:
        """The weight Z that the premium gives to the group's own data."""
        return self._checked(self._shares()[0])

    @_summary
    def mean(self) -> jax.Array:
        """The premium."""
        (credibility, shrinkage), gap = self._shares(), self.average - self.complement
        from_prior, from_data = self.complement + credibility * gap, self.average - shrinkage * gap
        return self._checked(xp.where(credibility < 0.5, from_prior, from_data))

    @_summary
    def mse_known_mean(self) -> jax.Array:
        """The mean squared error if the prior mean were exact."""
        return self._checked(self._shares()[1] * self.between)

    @_summary
    def mse(self) -> jax.Array:
        """The mean squared error, including that of the prior mean. The variances count as known."""
        return self.mse_known_mean + self._shares()[1] ** 2 * self.complement_mse

    @_summary
    def plugin_sd(self) -> jax.Array:
        """The root of `mse`."""
        return safe_sqrt(self.mse)

    @_summary
    def status(self) -> jax.Array:
        """Each group's `Status` flags, including those of the fit."""
        own = flag(self.weight == 0, Status.NO_DATA) | flag(self.weight == np.inf, Status.EXACT)
        return settled(self.flags | own)

    def _shares(self) -> tuple[jax.Array, jax.Array]:
        """Z and 1 - Z, each to full precision."""
        exact = self.weight == np.inf
        signal = xp.where(exact, 0, self.weight) * self.between
        inverse = ratio(1, signal + self.noise, 0)
        shrinkage = xp.where(signal + self.noise > 0, self.noise * inverse, 1)
        return xp.where(exact, 1, signal * inverse), xp.where(exact, 0, shrinkage)

    def _checked(self, values: jax.Array) -> jax.Array:
        return xp.where(self.flags & Status.INVALID, np.nan, values)


class Premiums(PlugIn, CredibilityEstimates):
    """The classical premiums, with errors that include the uncertainty of the variances.

    Attributes:
        weight: each group's total.

    Example:
        >>> premiums = credibility.buhlmann([[1, 3], [5, 7], [9, 11]]).posterior()
        >>> premiums.raw, premiums.credibility.round(4)
        (array([ 2.,  6., 10.]), array([0.9375, 0.9375, 0.9375]))
    """

    adjusted: PlugIn
    """The same groups under the adjusted variances."""
    between_df: jax.Array
    noise_df: jax.Array
    nonnegative: jax.Array = integers()

    documented = "credibility mse mse_known_mean status total weight"

    def total(self, weights: ArrayLike = 1.0) -> Total:
        """The distribution of Σ wᵢ θᵢ, with the error of the collective mean that all groups share."""
        if np.size(self.complement_mse) > 1:
            raise ValueError("in a hierarchy the groups' errors depend on their parents; use the fit's total")
        return totals.of_hierarchy((self,), (), weights)

    @classmethod
    def of(cls, classical: PlugIn, *uncertainty: Any) -> Premiums:
        """From the fields of a `PlugIn`, and then this class's own."""
        return cls(*(vars(classical)[field.name] for field in dataclasses.fields(PlugIn)), *uncertainty)

    @_summary
    def sd(self) -> jax.Array:
        """The premium's root mean squared error under the adjusted variances, and at least `plugin_sd`."""
        return safe_sqrt(xp.maximum(self.adjusted.mse + (self.adjusted.mean - self.mean) ** 2, self.mse))

    @_summary
    def df(self) -> jax.Array:
        """The degrees of freedom of `sd`."""
        return blended_df(self.adjusted.credibility, self.between_df, self.noise_df)


class VectorPremiums(CredibilityEstimates):
    """One vector per group: its coefficients or its outcomes.

    Attributes:
        weight: each group's total.
        prior_mean: what the group is shrunk towards.
        status: each group's `Status` flags, including those of the fit.

    Example:
        >>> value = [[[1, 2], [3, 1]], [[5, 8], [7, 9]], [[9, 2], [11, 4]]]
        >>> premiums = credibility.multivariate_buhlmann_straub(value).posterior()
        >>> premiums.mean.shape, premiums.credibility.shape
        ((3, 2), (3, 2, 2))
    """

    raw: jax.Array
    """The group's own estimate, or NaN if its rows do not determine one."""
    weight: jax.Array
    prior_mean: jax.Array
    credibility: jax.Array
    """The matrix Z."""
    mean: jax.Array
    """The credibility estimate."""
    mse: jax.Array
    """Its error matrix, including the error of the collective mean. The covariances count as known."""
    adjusted_mse: jax.Array
    """Its error matrix under the adjusted covariance."""
    df: jax.Array
    """The degrees of freedom of `sd`, with shape (groups, 1)."""
    nonnegative: jax.Array = integers()
    status: jax.Array = integers()

    documented = "credibility mse status weight"

    @cached
    def plugin_sd(self) -> jax.Array:
        """The root of each component's `mse`."""
        return safe_sqrt(xp.maximum(diagonal(self.mse), 0))

    @cached
    def sd(self) -> jax.Array:
        """The root of each component's `adjusted_mse`, and at least `plugin_sd`."""
        return xp.maximum(safe_sqrt(xp.maximum(diagonal(self.adjusted_mse), 0)), self.plugin_sd)


def settled(status: jax.Array) -> jax.Array:
    """An invalid result has no other flag."""
    return xp.where(status & Status.INVALID, np.int32(Status.INVALID), status)
