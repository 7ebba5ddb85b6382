"""Fitting the weights of a mixture whose components are laid out in advance."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes import distributions
from jaxbayes.core.layout import align, flatten
from jaxbayes.core.programs import jit, jit_with
from jaxbayes.distributions import AdaptiveShrinkage, Distribution, Mixture
from jaxbayes.distributions.layouts import SpikeAndSlab
from jaxbayes.inference.engines.choose import component_marginals
from jaxbayes.inference.evidence import frequencies
from jaxbayes.inference.learned import grids
from jaxbayes.inference.learned.grids import Estimates
from jaxbayes.likelihoods import Likelihood, Normal
from jaxbayes.numerics.elementary import log, ratio
from jaxbayes.numerics.linear import diagonal, matmul
from jaxbayes.numerics.roots import find_root, with_slope
from jaxbayes.numerics.simplex import Problem, Weights
from jaxbayes.numerics.tallies import Sample, Tally

_LEAST_SAMPLE = 2**10


class Rows(NamedTuple):
    """Flat data, and how often each row counts."""

    data: Likelihood
    counts: jax.Array

    @classmethod
    def of(cls, data: Likelihood, weights: jax.Array | None) -> "Rows":
        """From the arguments of `fit`."""
        counts = jnp.broadcast_to(frequencies(data, weights), data.batch_shape)
        return cls(flatten(data, data.batch_shape, keep_shared=True), counts.ravel())

    @property
    def estimates(self) -> Estimates:
        """Those of the rows that count."""
        return Estimates.of(self.data, self.counts != 0)

    @property
    def typical_error(self) -> jax.Array:
        """The geometric mean of the rows' standard errors."""
        return lax.stop_gradient(jnp.exp(self.average(jnp.log(self.estimates.width))))

    def average(self, values: jax.Array) -> jax.Array:
        """The mean over the rows that count, or 0."""
        return ratio(jnp.sum(self.counts * jnp.where(self.counts != 0, values, 0)), self.counts.sum(), 0)

    def mode_and_scales(
        self, layout: AdaptiveShrinkage | SpikeAndSlab
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        """The mode and its `scale_range`. For a mode to fit, a start, and a range that suits any outcome."""
        centre, width = estimates = self.estimates
        if not layout.fit_mode:
            return layout.mode, estimates.scale_range(layout.mode)
        start, precision = estimates.densest(self.counts), (width.min() / width) ** 2
        mean = start + ratio(self.average(precision * (centre - start)), self.average(precision), 0)
        return lax.stop_gradient(start), (estimates.scale_range(start)[0], estimates.scale_range(mean)[1])

    def tally(self, components: int) -> Tally:
        """The data and their counts, in blocks that suit this many components."""
        return Tally.of(self, self.counts, max(1, components // 4))

    def sample(self, origin: jax.Array, components: int) -> Sample | None:
        """Rows to start from, if there are enough for that to pay."""
        rows = len(self.counts)
        if rows < 4 * _LEAST_SAMPLE:
            return None
        size = max(_LEAST_SAMPLE, min(rows // 12, 2**22 // components))
        return lax.stop_gradient(self.estimates.sample(origin, 2 ** int(math.log2(size))))

    def log_likelihoods(self, prior: Mixture) -> jax.Array:
        """Each component's log marginal, of shape (components, rows). Rows that do not count have zeros."""
        counted = self.counts != 0
        logs = component_marginals(self.data.only(counted), align(prior, 1).blend())[0]
        return jnp.where(counted, logs, 0)

    def problem(self, start: Mixture, penalty: jax.Array) -> Problem:
        """The problem of the weights. A component that has none at the start is left out."""

        def likelihoods(block: Rows) -> jax.Array:
            if type(block.data) is Normal and isinstance(start.components, distributions.Normal):
                return _normal_likelihoods(block.data, block.counts != 0, start)
            logs = jnp.where(start.weights[:, None] > 0, block.log_likelihoods(start), -jnp.inf)
            return jnp.exp(logs - lax.stop_gradient(logs.max(axis=0)))

        return Problem(self.tally(start.size), likelihoods, penalty)


def _normal_likelihoods(data: Normal, counted: jax.Array, start: Mixture) -> jax.Array:
    """The commonest table of all, without a logarithm in each cell."""
    loc, scale = (x[..., None] for x in (start.components.loc, start.components.scale))
    data = data.only(counted)
    precision, residual = lax.rsqrt(data.se**2 + scale**2), jnp.where(counted, data.estimate - loc, 0)
    exponent = jnp.where(start.weights[:, None] > 0, -((residual * precision) ** 2) / 2, -jnp.inf)
    return (
        lax.stop_gradient(data.se) * precision * jnp.exp(exponent - lax.stop_gradient(exponent.max(axis=0)))
    )


class Solution(NamedTuple):
    """A fitted prior, and how close it is to the maximum."""

    prior: Mixture
    gap: jax.Array
    gradient_norm: jax.Array
    converged: jax.Array
    possible: jax.Array
    """Whether the prior can give every row."""


def solve(rows: Rows, start: Mixture, penalty: jax.Array, tolerance: float | None = None) -> Weights:
    """The best weights. The result is not differentiable."""
    rows, start, penalty = lax.stop_gradient((rows, start, penalty))
    sample = rows.sample(start.mean, start.size)
    return rows.problem(start, penalty).solve(start.weights, sample, tolerance)


@jit_with("differentiable")
def fit_weights(rows: Rows, start: Mixture, penalty: jax.Array, differentiable: bool) -> Solution:
    """The mixture with its best weights. The implicit derivative is optional, as tracing it is slow."""
    found = solve(rows, start, penalty)
    weights = rows.problem(start, penalty).implicit(found) if differentiable else found.weights
    slope = jnp.where(found.weights > 0, found.slope, jnp.maximum(found.slope, 0))
    norm = jnp.sqrt(jnp.sum(slope**2))
    return Solution(
        start.replace(weights=weights), found.gap, norm, found.converged, jnp.isfinite(found.value)
    )


@jit_with("size", "outcomes")
def scale_mixture(
    layout: AdaptiveShrinkage,
    mode: jax.Array,
    ends: tuple[jax.Array, jax.Array],
    size: int,
    outcomes: tuple[int, ...],
) -> Mixture:
    """The components of adaptive shrinkage, with a weight of 1 on those in use. The point mass is first."""
    scales, used = grids.scale_grid(*ends, size) if layout.scales is None else (layout.scales, jnp.ones(size))
    components: Distribution
    if not outcomes:
        components = distributions.Normal.unchecked(loc=jnp.full(size + 1, mode), scale=jnp.append(0, scales))
    else:
        patterns: list[Any] = [grids.canonical_covariances(*outcomes)] if layout.canonical else []
        if layout.covariances is not None:
            patterns.append(layout.covariances / diagonal(layout.covariances).max(axis=1)[:, None, None])
        shapes = jnp.concatenate(patterns, dtype=mode.dtype)
        covariances = (scales[:, None, None, None] ** 2 * shapes).reshape(-1, *outcomes * 2)
        covariances, used = jnp.pad(covariances, [(1, 0), (0, 0), (0, 0)]), jnp.repeat(used, len(shapes))
        components = distributions.MultivariateNormal.unchecked(
            loc=jnp.full(covariances.shape[:2], mode), covariance=covariances
        )
    return Mixture.unchecked(weights=jnp.append(1, used).astype(mode.dtype), components=components)


@jit
def with_best_mode(rows: Rows, start: Mixture, penalty: jax.Array) -> Mixture:
    """The components, moved together to the nearest maximum of the profile likelihood."""
    unit = rows.typical_error

    def moved(shift: jax.Array) -> Mixture:
        return start.replace(components=start.components.replace(loc=start.components.loc + unit * shift))

    def descent(shift: jax.Array) -> jax.Array:
        # The weights are at their maximum, so their own movement adds nothing to the slope.
        weights = fit_weights(rows, moved(shift), penalty, True).prior.weights

        def value(x: jax.Array) -> jax.Array:
            problem = rows.problem(moved(x), penalty)
            return problem.tally.sum(
                lambda block, c: jnp.sum(
                    c * log(jnp.where(c != 0, matmul(weights, problem.likelihoods(block)), 1))
                )
            )

        return -with_slope(value)(shift)[1]

    return moved(find_root(with_slope(descent), jnp.zeros_like(unit), 1.0))
