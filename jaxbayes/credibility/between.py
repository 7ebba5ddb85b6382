"""One level of a hierarchy: how much nodes differ around their parents, and what the parents learn.

Bühlmann-Straub, each level of Jewell's model, each coefficient at the barycentre and James-Stein
are all this estimator.
"""

from typing import NamedTuple

import jax

from jaxbayes.core import xp
from jaxbayes.credibility.grouping import Grouping
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.roots import find_root

METHODS = ("unbiased", "ohlsson", "iterative")


class Between(NamedTuple):
    """An estimate of the variance between nodes."""

    variance: jax.Array
    untruncated: jax.Array
    identified: jax.Array


class Level(NamedTuple):
    """Nodes whose statistics are `value`, with error variance `noise / weight`."""

    value: jax.Array
    weight: jax.Array
    noise: jax.Array
    parents: Grouping
    centred: bool = False
    """Whether the parents' means are known to be zero."""

    def between(self, method: str, lost_df: int = 0) -> Between:
        """The variance around the parents. James-Stein gives up two degrees of freedom."""
        df = xp.maximum(self._df() - lost_df, 0)
        excess, size = self._squares() - df * self.noise, self._size()
        informative = (df > 0) & (size > 0)
        excess, size = xp.where(informative, excess, 0), xp.where(informative, size, 0)
        if method == "unbiased":
            each, count = ratio(excess, size, 0), xp.maximum(informative.sum(), 1).astype(size.dtype)
            return Between(_truncated(each).sum() / count, each.sum() / count, informative.any())
        pooled = ratio(excess.sum(), size.sum(), 0)
        variance = _truncated(pooled) if method == "ohlsson" else self._iterate(pooled, df.sum())
        return Between(variance, pooled, informative.any())

    def scatter(self) -> jax.Array:
        """The noise that would explain all the differences between nodes."""
        return ratio(self._squares().sum(), self._df().sum(), 0)

    def upwards(self, between: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The parents' own value, weight and noise."""
        weight, noise = self._precisions(between)
        total, weighted = self.parents.totals(weight, weight * self.value)
        return ratio(weighted, total, 0), total, noise

    def _precisions(self, between: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Weights and a noise whose ratios are 1 / (between + v), and which survive zero variances."""
        unit = xp.stop_gradient(self.weight.max())
        relative, noise = self.weight * ratio(1, unit, 0), between + ratio(self.noise, unit, 0)
        own, common = ratio(between, noise, 0), ratio(ratio(self.noise, unit, 0), noise, 1)
        return ratio(relative, own * relative + common, 0), noise

    def _df(self) -> jax.Array:
        children = self.parents.total((self.weight > 0).astype(self.weight.dtype))
        return children if self.centred else xp.maximum(children - 1, 0)

    def _residuals(self, weight: jax.Array) -> jax.Array:
        if self.centred:
            return self.value
        total, weighted = self.parents.totals(weight, weight * self.value)
        return self.value - self.parents.spread(ratio(weighted, total, 0))

    def _squares(self) -> jax.Array:
        return self.parents.total(self.weight * self._residuals(self.weight) ** 2)

    def _size(self) -> jax.Array:
        """What multiplies the between variance in the expected squares."""
        if self.centred:
            return self.parents.total(self.weight)
        return self.parents.total(self.weight * others_share(self.weight, self.parents))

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
