"""Estimates with known standard errors."""

from typing import ClassVar, Self

import jax
import numpy as np

from jaxbayes import distributions, families
from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.rules import Rule, measurement
from jaxbayes.core.status import Status, flag
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.centred import Hyper
from jaxbayes.distributions.shifts import Shifts
from jaxbayes.families.likelihood import Chart, ExponentialLikelihood
from jaxbayes.numerics.elementary import reciprocal
from jaxbayes.numerics.quadrature.factors import Warped
from jaxbayes.numerics.quadrature.integrand import Factor, lay_out
from jaxbayes.numerics.special import LOG_2PI
from jaxbayes.numerics.support import REAL, Support


@uses_xp
class Normal(ExponentialLikelihood):
    """estimate ~ N(mean, se²). The parameter is the mean.

    Args:
        estimate: NaN if there is none.
        se: its standard error. An infinite one carries no information, and zero marks an exact value.

    Example:
        >>> jb.posterior(likelihoods.Normal(10, se=[0, 1, 3, np.inf]), dist.Normal()).mean.round(3)
        array([10.,  5.,  1.,  0.])
    """

    estimate: jax.Array
    se: jax.Array

    family = families.normal
    form = distributions.Normal
    short_terms: ClassVar[bool] = True
    centre_step: ClassVar[float] = float("inf")

    documented = "estimate se"

    def __init__(self, estimate: ArrayLike, se: ArrayLike) -> None:
        self._store(estimate=estimate, se=se)

    def rules(self) -> list[Rule]:
        return [measurement("estimate", self.estimate), Rule("se", "be non-negative", self.se, self.se < 0)]

    @property
    def absent(self) -> jax.Array:
        return xp.isnan(self.estimate) | ~(self.se**2 < np.inf)

    @property
    def fittable(self) -> jax.Array:
        return self.usable & (self.se**2 > 0)

    @property
    def exact(self) -> jax.Array:
        """Which rows have no noise."""
        return self.usable & ~self.fittable

    def rough(self) -> tuple[jax.Array, jax.Array]:
        return self.estimate, self.se

    def with_noise_floor(self, variance: jax.Array | None) -> Self:
        return self if variance is None else self.replace(se=xp.where(self.se == 0, variance**0.5, self.se))

    def factor(self, support: Support) -> Factor:
        noise = distributions.Normal.unchecked(
            loc=xp.where(self.fittable, self.estimate, np.nan), scale=xp.where(self.fittable, self.se, 1)
        )
        factor = Shifts(lay_out(noise), sign=-1)
        return factor if support == REAL else Warped(factor, support)

    def row_status(self) -> jax.Array:
        return flag(self.absent, Status.NO_DATA) | flag(self.exact, Status.EXACT)

    def statistics(self) -> tuple[jax.Array, jax.Array]:
        precision = 1 / self.se**2
        return self.estimate * precision, precision

    def log_marginal(self, hyper: Hyper) -> jax.Array:
        residual, variance = self.estimate - hyper.centre, self.se**2 + hyper.dispersion
        density = log_normal_kernel(residual, xp.where(variance == 0, 1, variance)) - LOG_2PI / 2
        return xp.where(variance == 0, xp.where(residual == 0, np.inf, -np.inf), density)

    def update(self, hyper: Hyper) -> Hyper:
        # Written with variances, not weights, so that it also holds where se is zero.
        credibility, shrinkage = self._shares(hyper)
        estimate = self.only(self.usable).estimate
        residual = estimate - hyper.centre
        centre = xp.where(
            credibility < 0.5, hyper.centre + credibility * residual, estimate - shrinkage * residual
        )
        return Hyper(centre, shrinkage * hyper.dispersion)

    def posterior_variance(self, hyper: Hyper) -> jax.Array:
        return self.update(hyper).dispersion

    def credibility(self, hyper: Hyper) -> jax.Array:
        return self._shares(hyper)[0]

    def centre_at(self, chart: Chart, offset: jax.Array) -> jax.Array:
        return chart.origin + offset * xp.sqrt(chart.unit)

    def fit_terms(self, chart: Chart, offset: jax.Array, dispersion: jax.Array) -> jax.Array:
        # Taking the origin off first keeps the offset's digits when the data are far from zero.
        residual = (self.estimate - chart.origin) * xp.rsqrt(chart.unit) - offset
        return log_normal_kernel(residual, self._variance(chart, dispersion))

    def precision_terms(self, chart: Chart, dispersion: jax.Array) -> jax.Array:
        """What each row adds to the precision of the offset."""
        return reciprocal(self._variance(chart, dispersion))

    def _variance(self, chart: Chart, dispersion: jax.Array) -> jax.Array:
        return self.se**2 * (1 / chart.unit) + dispersion

    def _shares(self, hyper: Hyper) -> tuple[jax.Array, jax.Array]:
        """Z and 1 - Z, each to full precision."""
        usable = self.usable
        noise = self.only(usable).se ** 2
        total = noise + hyper.dispersion
        inverse = 1 / xp.where(total == 0, 1, total)
        credibility = xp.where(noise == 0, 1, hyper.dispersion * inverse)
        return xp.where(usable, credibility, 0), xp.where(usable, noise * inverse, 1)


def log_normal_kernel(residual: jax.Array, variance: jax.Array) -> jax.Array:
    """The normal log density without its constant, for a positive variance."""
    return -(xp.log(variance) + residual * (residual * reciprocal(variance))) / 2
