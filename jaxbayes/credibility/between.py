"""One level of a hierarchy: the variance of nodes around their parents, and the parents' own estimates.

Bühlmann-Straub, each level of Jewell's model, each coefficient at the barycentre and James-Stein
are all this estimator.
"""

from typing import NamedTuple

import jax

from jaxbayes.core import xp
from jaxbayes.core.loops import cond, fori_loop
from jaxbayes.credibility.grouping import Grouping
from jaxbayes.credibility.uncertainty import REWEIGHTINGS, standard_error
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.roots import find_root

METHODS = ("unbiased", "ohlsson", "iterative")
_MANY_NODES = 20_000


class Between(NamedTuple):
    """An estimate of the variance between nodes."""

    variance: jax.Array
    untruncated: jax.Array
    identified: jax.Array
    adjusted: jax.Array
    """The variance raised by its own uncertainty. The sd and the intervals use this one."""
    df: jax.Array


class Level(NamedTuple):
    """Nodes whose statistics are `value`, with error variance `noise / weight`."""

    value: jax.Array
    weight: jax.Array
    noise: jax.Array
    parents: Grouping
    centred: bool = False
    """Whether the parents' means are known to be zero."""

    def between(self, method: str, noise_df: jax.Array, lost_df: int = 0) -> Between:
        """The variance around the parents. James-Stein gives up two degrees of freedom."""
        squares, size, df = moments = self._moments()
        kept = xp.maximum(df - lost_df, 0)
        informative = (kept > 0) & (size > 0)
        excess, size = xp.where(informative, squares - kept * self.noise, 0), xp.where(informative, size, 0)
        if method == "unbiased":
            each, count = ratio(excess, size, 0), xp.maximum(informative.sum(), 1).astype(size.dtype)
            variance, untruncated = _truncated(each).sum() / count, each.sum() / count
        else:
            untruncated = ratio(excess.sum(), size.sum(), 0)
            variance = (
                _truncated(untruncated) if method == "ohlsson" else self._iterate(untruncated, kept.sum())
            )
        df = xp.where(df.sum() > 0, df.sum(), noise_df)

        def inflated(current: jax.Array | float, unit: jax.Array, sums: tuple[jax.Array, ...]) -> jax.Array:
            """The moment estimate A, under weights that allow for `current`, raised to A + S² / (S + A)."""
            squares, size, count = (x.sum() for x in sums)
            noise = _truncated(ratio(count * unit, size, 0) - current)
            estimate = _truncated(ratio(squares, size, 0) - noise)
            error = standard_error(estimate, noise, df, noise_df)
            return estimate + error * ratio(error, error + estimate, 0)

        def reweight(_: int, current: jax.Array) -> jax.Array:
            weight, unit = self._precisions(current)
            return inflated(current, unit, self._replace(weight=weight)._moments())

        # Where many nodes share the weight, the first estimate is precise enough, which halves a fit's time.
        many = len(self.weight) > _MANY_NODES and self.weight.sum() > _MANY_NODES * self.weight.max()
        adjusted = cond(
            many,
            lambda: inflated(0, self.noise, moments),
            lambda: fori_loop(REWEIGHTINGS, reweight, variance),
        )
        return Between(variance, untruncated, informative.any(), adjusted, df)

    def scatter(self) -> jax.Array:
        """The estimate of `noise` if the between variance is taken as zero."""
        squares, _, df = self._moments()
        return ratio(squares.sum(), df.sum(), 0)

    def upwards(self, between: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The parents' own value, weight and noise."""
        weight, noise = self._precisions(between)
        total, weighted = self.parents.totals(weight, weight * self.value)
        return ratio(weighted, total, 0), total, noise

    def _precisions(self, between: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each precision 1 / (between + noise / weight) as a ratio, whose terms are finite if it is not."""
        unit = xp.stop_gradient(self.weight.max())
        relative, noise = self.weight * ratio(1, unit, 0), between + ratio(self.noise, unit, 0)
        own, common = ratio(between, noise, 0), ratio(ratio(self.noise, unit, 0), noise, 1)
        return ratio(relative, own * relative + common, 0), noise

    def _moments(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """For each parent: the squares, whose mean is size * between + df * noise, the size and the df."""
        weight, parents = self.weight, self.parents
        squares, children = parents.totals(
            weight * self._residuals(weight) ** 2, (weight > 0).astype(weight.dtype)
        )
        if self.centred:
            return squares, parents.total(weight), children
        return squares, parents.total(weight * others_share(weight, parents)), xp.maximum(children - 1, 0)

    def _residuals(self, weight: jax.Array) -> jax.Array:
        if self.centred:
            return self.value
        total, weighted = self.parents.totals(weight, weight * self.value)
        return self.value - self.parents.spread(ratio(weighted, total, 0))

    def _iterate(self, pooled: jax.Array, df: jax.Array) -> jax.Array:
        """The fixed point of Bichsel and Straub. It is positive just when the pooled estimate is."""
        exists = pooled > 0
        start = xp.stop_gradient(xp.where(exists, pooled, 1))

        def mismatch(log_ratio: jax.Array) -> tuple[jax.Array, jax.Array]:
            """df / Σ p r² - 1 for precisions p, and its slope in the log of the variance."""
            between = start * xp.exp(log_ratio)
            weight, noise = self._precisions(between)
            pull = weight * (residual := self._residuals(weight))
            squares = xp.sum(pull * residual)
            slope = df * ratio(between, squares, 0) * ratio(xp.sum(pull**2), squares, 0)
            return xp.where(exists, ratio(df * noise, squares, 1) - 1, log_ratio), xp.where(exists, slope, 1)

        log_ratio = find_root(mismatch, xp.zeros_like(start), 1.0)
        return xp.where(exists, start * xp.exp(log_ratio), 0)


def others_share(weight: jax.Array, parents: Grouping) -> jax.Array:
    """1 - weight / total, without the cancellation where one node has nearly all the weight."""
    total = parents.spread(parents.total(weight))
    major = weight > 0.75 * total
    rest = parents.spread(parents.total(xp.where(major, 0, weight)))
    return xp.where(major, rest, total - weight) * ratio(1, total, 0)


def _truncated(variance: jax.Array) -> jax.Array:
    return xp.where(variance > 0, variance, 0)
