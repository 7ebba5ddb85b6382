"""Credibility estimates of groups, with their errors."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.kernels import rowwise
from jaxbayes.core.layout import per_event
from jaxbayes.core.precision import cached, derived, public
from jaxbayes.core.records import Node, describe, integers, map_numbers
from jaxbayes.core.status import Status, flag
from jaxbayes.numerics.elementary import ratio, safe_sqrt
from jaxbayes.numerics.linear import diagonal


def _summary[T](function: Callable[[Any], T]) -> derived[T]:
    return derived(function, lambda method: public(rowwise(method)))


class Premiums(Node):
    """One entry per group. Summaries are computed when they are first asked for."""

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
    def sd(self) -> jax.Array:
        """The root of `mse`."""
        return safe_sqrt(self.mse)

    @_summary
    def status(self) -> jax.Array:
        """Each group's `Status` flags, including those of the fit."""
        own = flag(self.weight == 0, Status.NO_DATA) | flag(self.weight == np.inf, Status.EXACT)
        return settled(self.flags | own)

    def __repr__(self) -> str:
        return describe("Premiums", {"mean": self.mean, "sd": self.sd, "status": self.status})

    def _shares(self) -> tuple[jax.Array, jax.Array]:
        """Z and 1 - Z, each to full precision."""
        exact = self.weight == np.inf
        signal = xp.where(exact, 0, self.weight) * self.between
        inverse = ratio(1, signal + self.noise, 0)
        shrinkage = xp.where(signal + self.noise > 0, self.noise * inverse, 1)
        return xp.where(exact, 1, signal * inverse), xp.where(exact, 0, shrinkage)

    def _checked(self, values: jax.Array) -> jax.Array:
        return xp.where(self.flags & Status.INVALID, np.nan, values)


class VectorPremiums(Node):
    """One vector per group: its coefficients or its outcomes."""

    raw: jax.Array
    """The group's own estimate, or NaN if its rows do not determine one."""
    weight: jax.Array
    prior_mean: jax.Array
    credibility: jax.Array
    """The matrix Z."""
    mean: jax.Array
    """The credibility estimate."""
    mse: jax.Array
    """Its error matrix, including the error of the collective mean."""
    status: jax.Array = integers()

    @cached
    def sd(self) -> jax.Array:
        """The root mean squared error of each component."""
        return safe_sqrt(xp.maximum(diagonal(self.mse), 0))

    def __repr__(self) -> str:
        return describe("VectorPremiums", {"mean": self.mean, "sd": self.sd, "status": self.status})


def settled(status: jax.Array) -> jax.Array:
    """An invalid result has no other flag."""
    return xp.where(status & Status.INVALID, np.int32(Status.INVALID), status)


def void_invalid[T](status: jax.Array, tree: T) -> T:
    """NaN in each array wherever the status, which covers its leading axes, is invalid."""
    invalid = status & Status.INVALID
    return map_numbers(lambda x, _: xp.where(per_event(invalid, x.ndim - invalid.ndim), np.nan, x), tree)
