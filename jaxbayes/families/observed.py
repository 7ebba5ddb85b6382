"""Data from a family that is known only by its log-normaliser."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes.core import xp
from jaxbayes.core.kernels import kernel
from jaxbayes.core.loops import select
from jaxbayes.core.precision import ArrayLike, epsilon
from jaxbayes.core.programs import jit
from jaxbayes.core.records import static
from jaxbayes.core.rules import Rule, amount, measurement
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions.centred import Hyper
from jaxbayes.families.likelihood import Chart, ExponentialLikelihood
from jaxbayes.families.prior import ConjugateFamily, FamilyPrior
from jaxbayes.numerics.linear import diagonal, matvec
from jaxbayes.numerics.roots import with_slope
from jaxbayes.numerics.support import REAL


class Observed(ExponentialLikelihood):
    """What `ExponentialFamily.observe` returns."""

    source: ConjugateFamily = static()
    total: jax.Array
    weight: jax.Array

    approximate: ClassVar[bool] = True

    documented = "family total weight"

    def __init__(self, source: ConjugateFamily, total: ArrayLike, weight: ArrayLike) -> None:
        vars(self)["source"] = source
        self._store(total=total, weight=weight)

    def event_ndim_of(self, name: str) -> int:
        return self.source.event_ndim if name == "total" else 0

    def rules(self) -> list[Rule]:
        rules = [measurement("total", self.total), amount("weight", self.weight)]
        if self.source.event_ndim:
            return rules
        low, high = bounds = self.source.data_range
        weighted = self.weight > 0
        average = self.total / (self.weight + (weighted ^ True))
        outside = weighted & ((average < low) | (average > high))
        return [*rules, Rule("total", f"have an average in {bounds}", self.total, outside)]

    @property
    def family(self) -> ConjugateFamily:
        return self.source

    @property
    def form(self) -> ConjugateFamily:
        return self.source

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.total.shape[-1:] if self.source.event_ndim else ()

    @property
    def separable(self) -> bool:
        return not self.source.event_ndim

    def statistics(self) -> tuple[jax.Array, jax.Array]:
        return self.total, self.weight

    def only(self, keep: jax.Array) -> Self:
        total = xp.where(self.per_event(keep), self.total, self._typical_mean())
        return self.replace(total=total, weight=xp.where(keep, self.weight, 1))

    def log_marginal(self, hyper: Hyper) -> jax.Array:
        return _log_marginal(self, self.source.from_hyper(hyper))

    def _ratio_of_normalisers(self, hyper: Hyper) -> jax.Array:
        """The log of the base measure times the ratio of the posterior's normaliser to the prior's.

        Each log normaliser grows like 1 / dispersion, so close to zero their difference is lost
        to rounding. There the first-order expansion in the dispersion is closer.
        """
        eta = self.source.natural(hyper.centre)
        slope, size = self._slope_in_dispersion(hyper.centre, eta)
        rounding = epsilon(eta) * (self._sum(abs(hyper.centre * eta)) + abs(self.source.value(eta)) + 1)
        near_zero = lax.stop_gradient(hyper.dispersion * (hyper.dispersion * size) ** 2 < rounding)

        prior = Hyper(hyper.centre, jnp.where(hyper.dispersion == 0, 1, hyper.dispersion))
        before, after = (self.source.from_hyper(h).log_normalizer() for h in (prior, self.update(prior)))
        expansion = self._log_kernel(eta) + hyper.dispersion * slope
        return self._log_base_measure() + select(near_zero, expansion, after - before)

    def posterior_variance(self, hyper: Hyper) -> jax.Array:
        return self.source.from_hyper(self.update(hyper)).moments().variance

    def posterior_status(self, hyper: Hyper) -> jax.Array:
        accurate = self.source.from_hyper(self.update(hyper)).moments().accurate
        return super().posterior_status(hyper) | flag(~accurate, Status.INACCURATE)

    def unit_variance(self, mean: jax.Array) -> jax.Array:
        if self.source.event_ndim:
            return diagonal(self.source.variance(self.source.natural(mean)))
        certain = (mean == self.support.low) | (mean == self.support.high)
        eta = self.source.natural(jnp.where(certain, self.support.middle, mean))
        return jnp.where(certain, 0, self.source.variance(eta))

    def unit_variance_and_slope(self, mean: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _variance_and_slope(self.replace(total=None, weight=None), mean)

    def centre_at(self, chart: Chart, offset: jax.Array) -> jax.Array:
        if not self.source.event_ndim and self.support != REAL:
            return super().centre_at(chart, offset)
        # With no ends to measure from, move the natural parameter by about a standard deviation.
        scale = xp.rsqrt(self.unit_variance(chart.origin)) if self.source.domain == REAL else 1
        return self.source.mean(self.source.domain.move(self.source.natural(chart.origin), scale * offset))

    def _slope_in_dispersion(self, mean: jax.Array, eta: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The log marginal's derivative at zero dispersion, and the size of the terms in it."""
        family, residual = self.source, self.total - self.per_event(self.weight) * mean
        if family.event_ndim:
            log_determinant = family.batched(jax.grad(lambda e: jnp.linalg.slogdet(family.variance(e))[1]), 1)
            solved = matvec(jnp.linalg.inv(family.variance(eta)), residual)
            skew, dimension = log_determinant(eta), eta.shape[-1]
        else:
            solved = residual / family.variance(eta)
            skew, dimension = family.batched(family.variance_derivative(1), 0)(eta), 1
        terms = self._sum(solved * residual), -dimension * self.weight, -self._sum(solved * skew)
        return sum(terms) / 2, sum(map(abs, terms)) / 2  # type: ignore[return-value]

    def _log_prob(self, parameter: jax.Array) -> jax.Array:
        return self._log_base_measure() + self._log_kernel(self.source.natural(parameter))

    def _log_kernel(self, eta: jax.Array) -> jax.Array:
        return self._sum(self.total * eta) - self.weight * self.source.value(eta)

    def _log_base_measure(self) -> jax.Array | float:
        if self.source.log_base_measure is None:
            return 0.0
        signature = "(k),()->()" if self.source.event_ndim else "(),()->()"
        return jnp.vectorize(self.source.log_base_measure, signature=signature)(self.total, self.weight)

    def _typical_mean(self) -> jax.Array:
        return self.source.mean(xp.full_like(self.total, self.source.domain.middle, shape=self.event_shape))

    def _sum(self, values: jax.Array) -> jax.Array:
        return values.sum(axis=-1) if self.source.event_ndim else values


@kernel
def _log_marginal(data: Observed, prior: FamilyPrior) -> jax.Array:
    return data._ratio_of_normalisers(prior.hyper)


@jit
def _variance_and_slope(data: Observed, mean: jax.Array) -> tuple[jax.Array, jax.Array]:
    return with_slope(data.unit_variance)(mean)
