"""The best affine estimate from known moments (F1.2, F2.7 to F2.13).

`mean` is m*, `within` is E and `between` is D. Leading axes are a batch, and broadcast.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.blocks import block_size, map_blocks
from jaxbayes.core.kernels import rowwise
from jaxbayes.core.layout import flatten, per_event
from jaxbayes.core.precision import ArrayLike, as_array, public, uncompiled
from jaxbayes.core.programs import jit_on_device, static_in
from jaxbayes.core.records import events, is_traced, map_numbers, on_host
from jaxbayes.core.rules import Checked, Rule, amount, enforce, finite, measurement, non_negative
from jaxbayes.core.status import Status, flag
from jaxbayes.credibility.boundary import borrow, on_borrowed
from jaxbayes.credibility.premiums import PlugIn
from jaxbayes.distributions.multivariate_normal import covariance_rules
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.gaussian import condition
from jaxbayes.numerics.linear import restrict, solve_positive


class LinearEstimate(NamedTuple):
    """A scalar estimate, its credibility Z, and its mean squared error over data sets.

    Attributes:
        estimate: Z x̄ + (1 - Z) m*.
        credibility: Z.
        mse: (1 - Z) D.

    Example:
        >>> estimate, z, mse = credibility.ericson(average=10, mean=5, within=4, between=1)
        >>> print(z)
        0.2
    """

    estimate: jax.Array
    credibility: jax.Array
    mse: jax.Array


def ericson(
    average: ArrayLike, mean: ArrayLike, within: ArrayLike, between: ArrayLike, n: ArrayLike = 1.0
) -> LinearEstimate:
    """The scalar estimate (D x̄ + E* m*) / (D + E*), with E* = within / n (F1.2).

    Args:
        average: x̄, the average of the group's observations.
        mean: m*, the mean of the groups' means.
        within: E, the expected variance of one observation about its group's mean.
        between: D, the variance of the groups' means.
        n: how many observations there are.

    Example:
        >>> print(*credibility.ericson(average=10, mean=5, within=4, between=1))
        6.0 0.2 0.8
    """
    arrays = [as_array(x) for x in (average, mean, within, between, n)]
    enforce(*_scalar_rules(*arrays))
    return _ericson(*arrays)


def linear_estimate(
    average: ArrayLike, mean: ArrayLike, within: ArrayLike, between: ArrayLike, n: ArrayLike = 1.0
) -> jax.Array:
    """Z x̄ + (I - Z) m*, from the average of n vectors (F2.7). A NaN component is left out.

    Args:
        average, mean: as in `ericson`, with the components on the last axis.
        within, between: as in `ericson`, with the components on the last two axes.
        n: how many vectors there are.

    Example:
        >>> credibility.linear_estimate([8, 0], [0, 0], [[1, 0], [0, 2]], [[2, 1], [1, 1]])
        array([5., 2.])
    """
    return _Problem.of(within, between, n, average, mean).solve(_Problem.estimate)


def credibility_matrix(within: ArrayLike, between: ArrayLike, n: ArrayLike = 1.0) -> jax.Array:
    """Z = nD (E + nD)⁻¹ (F2.8). D may be singular, and Z need not be symmetric.

    Args:
        within, between, n: E, D and the number of observations, as in `linear_estimate`.

    Example:
        >>> credibility.credibility_matrix([[4]], [[1]], n=12).round(3)
        array([[0.75]])
    """
    return _Problem.of(within, between, n).solve(_Problem.credibility)


def error_matrix(within: ArrayLike, between: ArrayLike, n: ArrayLike = 1.0) -> jax.Array:
    """(I - Z) D: the estimate's error, averaged over data sets. It is not a posterior covariance.

    Args:
        within, between, n: E, D and the number of observations, as in `linear_estimate`.

    Example:
        >>> credibility.error_matrix([[4]], [[1]], n=12).round(3)
        array([[0.25]])
    """
    return _Problem.of(within, between, n).solve(_Problem.error)


def prediction_error(within: ArrayLike, between: ArrayLike, n: ArrayLike = 1.0) -> jax.Array:
    """E + (I - Z) D: the error of the estimate as a forecast of one more observation.

    Args:
        within, between, n: E, D and the number of observations, as in `linear_estimate`.

    Example:
        >>> credibility.prediction_error([[4]], [[1]], n=12).round(3)
        array([[4.25]])
    """
    return _Problem.of(within, between, n).solve(_Problem.prediction_error)


def time_constant(within: ArrayLike, between: ArrayLike) -> jax.Array:
    """N = E D⁻¹, for which Z = n (N + nI)⁻¹ (F2.9, F2.10). It is NaN where D is singular.

    Args:
        within, between: E and D, as in `linear_estimate`.

    Example:
        >>> credibility.time_constant([[4]], [[0.5]]).round(3)
        array([[8.]])
    """
    return _Problem.of(within, between, 1.0).solve(_Problem.time_constant)


@uncompiled
def within_of_average(joint: ArrayLike) -> jax.Array:
    """E* = E[Var(x̄ | θ)] for dependent observations, to pass as `within` with n = 1 (F2.11 to F2.13).

    Args:
        joint: `joint[..., s, i, t, j]` is the expected conditional covariance of component i of
            observation s with component j of observation t.

    Example:
        >>> credibility.within_of_average(np.reshape([[4, 2], [2, 4]], (2, 1, 2, 1)))
        array([[3.]])
    """
    blocks = xp.asarray(joint)
    if blocks.ndim < 4 or blocks.shape[-4:-2] != blocks.shape[-2:]:
        raise ValueError(f"joint must have shape (..., n, p, n, p), but has shape {blocks.shape}")
    return blocks.mean(axis=(-4, -2))


def _scalar_rules(average: Any, mean: Any, within: Any, between: Any, n: Any) -> list[Rule]:
    return [
        measurement("average", average),
        finite("mean", mean),
        Rule("within", "be non-negative", within, (within >= 0) ^ True),
        non_negative("between", between),
        amount("n", n),
    ]


@public
@rowwise
def _ericson(*arrays: jax.Array) -> LinearEstimate:
    average, mean, within, between, n = xp.broadcast_arrays(*arrays)
    invalid = functools.reduce(xp.logical_or, (rule.broken for rule in _scalar_rules(*arrays)))
    seen = xp.isfinite(average) & (n > 0) & (within < np.inf)
    average, within, n = (xp.where(seen, x, 0) for x in (average, within, n))
    weight = xp.where(seen & (within == 0) & (between == 0), np.inf, n)
    flags = flag(invalid, Status.INVALID)
    premiums = PlugIn(average, weight, within, mean, xp.zeros_like(mean), between, flags)
    return LinearEstimate(premiums.mean, premiums.credibility, premiums.mse)


class _Problem(Checked):
    """A batch of problems. They are checked in the loop that solves them, which reads them once."""

    within: jax.Array = events(2)
    between: jax.Array = events(2)
    n: jax.Array
    average: jax.Array = events(1)
    mean: jax.Array = events(1)

    @classmethod
    def of(cls, within: Any, between: Any, n: Any, average: Any = None, mean: Any = None) -> Self:
        within, between = borrow(within), borrow(between)
        size = np.shape(within)[-1] if np.ndim(within) else 0
        average, mean = (np.zeros(size) if x is None else borrow(x) for x in (average, mean))
        problem = cls(within, between, borrow(n), average, mean)
        for name in ("within", "between", "average", "mean"):
            ndim, shape = problem.event_ndim_of(name), np.shape(getattr(problem, name))
            if not size or shape[-ndim:] != (size,) * ndim:
                wanted = ", ".join(["...", *[str(size or "p")] * ndim])
                raise ValueError(
                    f"{name} must have shape ({wanted}), but has shape {shape}; for scalars use ericson"
                )
        try:
            _ = problem.batch_shape
        except ValueError:
            shapes = ", ".join(f"{name} {np.shape(value)}" for name, value in vars(problem).items())
            raise ValueError(f"the shapes do not broadcast together: {shapes}") from None
        return problem

    def rules(self) -> list[Rule]:
        return [
            measurement("average", self.average),
            finite("mean", self.mean),
            amount("n", self.n),
            finite("between", self.between),
            *covariance_rules(self.within, "within"),
            *covariance_rules(self.between, "between"),
        ]

    def solve(self, answer: Callable[[_Problem], jax.Array]) -> jax.Array:
        """One of the methods below, for every row. A concrete result that is not finite raises."""
        result, suspect = on_borrowed(_solve, self, answer=answer)
        if not is_traced(suspect) and suspect:
            host = map_numbers(lambda x, _: np.asarray(x), self)
            enforce(*host.rules(), finite("within", host.within))  # `rules` lets its NaN through
            if answer is not _Problem.time_constant:
                raise ValueError("within + n between must be invertible; for a multinomial, drop a category")
        return result

    def estimate(self) -> jax.Array:
        return self._update().mean

    def credibility(self) -> jax.Array:
        return self._update().gain

    def error(self) -> jax.Array:
        n = self.n[..., None, None]
        return xp.where(n > 0, ratio(self._update().covariance, n, 0), self.between)

    def prediction_error(self) -> jax.Array:
        return self.within + self.error()

    def time_constant(self) -> jax.Array:
        invertible = cov.independent(self.between).all(axis=-1, keepdims=True)
        solved = solve_positive(restrict(self.between, invertible), self.within)[0].mT
        return xp.where(invertible[..., None], solved, np.nan)

    def _update(self) -> condition:
        """The Gaussian update with both covariances multiplied by n, which spares a division."""
        informs = self.n > 0
        prior = xp.where(informs, self.n, 0)[..., None, None] * self.between
        seen = xp.isfinite(self.average) & informs[..., None]
        return condition(self.mean, prior, self.average, self.within, seen, definite=True)


def _answers(problem: _Problem, answer: Callable[[_Problem], jax.Array]) -> jax.Array:
    shape = problem.batch_shape
    rows, count = flatten(problem, shape, keep_shared=True), math.prod(shape)

    def of_rows(own: _Problem) -> jax.Array:
        result = answer(own)
        return xp.where(per_event(own.invalid, result.ndim - 1), np.nan, result)

    def of_block(numbers: jax.Array) -> jax.Array:
        return of_rows(jax.tree.map(lambda x: x if len(x) == 1 else x[numbers], rows))

    # Blocks are of the rows' numbers, as a padded copy of the rows would double the cost.
    size = count if on_host(rows) else block_size(count, 2)
    result = (
        of_rows(rows) if size == count else map_blocks(of_block, jax.lax.iota(np.uint32, count), count, size)
    )
    return result.reshape(shape + result.shape[1:])


_by_rows = rowwise(_answers, ("answer",))


@static_in(jit_on_device, "answer")
def _solve(problem: _Problem, answer: Callable[[_Problem], jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The answer, with NaN in invalid rows, and whether any row is not finite."""
    result = _by_rows(problem, answer=answer)
    return result, ~xp.isfinite(result.sum())
