"""Positive measurements: waiting times, claim sizes and sample variances."""

import jax

from jaxbayes import distributions, families
from jaxbayes.core import xp
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.rules import Rule, amount
from jaxbayes.core.summaries import uses_xp
from jaxbayes.distributions.centred import Hyper
from jaxbayes.distributions.gamma import log_power_limit
from jaxbayes.likelihoods.condensed import NegativeBinomialMarginal
from jaxbayes.numerics.elementary import reciprocal
from jaxbayes.numerics.special import log_negative_binomial


@uses_xp
class _GammaTotal(NegativeBinomialMarginal):
    family = families.gamma
    form = distributions.InverseGamma

    @property
    def fittable(self) -> jax.Array:
        # A zero makes the likelihood grow without bound as the prior's centre shrinks.
        return self.usable & (self.statistics()[0] > 0)

    def log_marginal(self, hyper: Hyper) -> jax.Array:
        total, shape = self.statistics()
        log_jacobian = xp.log(shape / xp.where(total == 0, 1, total))
        density = log_jacobian + log_negative_binomial(*self.negative_binomial(hyper))
        return xp.where(total == 0, log_power_limit(shape - 1, 1 / hyper.centre), density)

    def negative_binomial(self, hyper: Hyper) -> tuple[jax.Array, jax.Array, jax.Array]:
        total, shape = self.statistics()
        return shape, total * reciprocal(hyper.centre), hyper.dispersion


@uses_xp
class Gamma(_GammaTotal):
    """The total of `shape` exponential observations. The parameter is the mean of one.

    Args:
        total: their sum.
        shape: the gamma shape of that sum, which need not be whole.

    Example:
        >>> jb.posterior(likelihoods.Gamma([2, 14], shape=2), dist.InverseGamma(3, 2)).mean.round(3)
        array([1., 4.])
    """

    total: jax.Array
    shape: jax.Array

    count_field = "shape"
    documented = "shape total"

    def __init__(self, total: ArrayLike, shape: ArrayLike = 1.0) -> None:
        self._store(total=total, shape=shape)

    def rules(self) -> list[Rule]:
        return [amount("total", self.total), amount("shape", self.shape)]

    def statistics(self) -> tuple[jax.Array, jax.Array]:
        return self.total, self.shape


@uses_xp
class Variance(_GammaTotal):
    """variance ~ σ² χ²(df) / df. The parameter is σ². It is gamma data with shape df / 2.

    Args:
        variance: a sample variance.
        df: its degrees of freedom.

    Example:
        >>> jb.posterior(likelihoods.Variance([0.5, 5], df=4), dist.InverseGamma(3, 2)).mean.round(3)
        array([0.75, 3.  ])
    """

    variance: jax.Array
    df: jax.Array

    count_field = "df"
    documented = "df variance"

    def __init__(self, variance: ArrayLike, df: ArrayLike) -> None:
        self._store(variance=variance, df=df)

    def rules(self) -> list[Rule]:
        return [amount("variance", self.variance), amount("df", self.df)]

    def statistics(self) -> tuple[jax.Array, jax.Array]:
        return self.variance * self.df / 2, self.df / 2

    def log_marginal(self, hyper: Hyper) -> jax.Array:
        return super().log_marginal(hyper) + xp.log(self.df / 2)
