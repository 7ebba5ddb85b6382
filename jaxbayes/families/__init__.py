"""Exponential families: the built-in ones, and the class that makes more.

A family observes the total of some weight of observations.

Attributes:
    normal: with unit variance. An estimate with standard error s has weight 1 / s².
    multivariate_normal: with the identity as its covariance.
    poisson: the weight is the exposure.
    binomial: the weight is the number of trials.
    multinomial: with one parameter per category, of which one is redundant.
    gamma: the exponential distribution. The weight is the gamma's shape.
    sample_variance: the total is a sum of squares, and the weight its degrees of freedom.
    negative_binomial: the geometric distribution. The weight is the negative binomial's size.

Example:
    >>> print(families.normal.mean(3), families.poisson.mean(0), families.binomial.mean(0))
    3.0 1.0 0.5
    >>> print(families.gamma.mean(-0.5), families.sample_variance.mean(-0.25))
    2.0 2.0
    >>> print(families.negative_binomial.mean(np.log(0.5)).round(3))
    1.0
    >>> print(families.multivariate_normal.mean([1, 2]), families.multinomial.mean([0, 0]))
    [1. 2.] [0.5 0.5]
"""

from jaxbayes.families.builtin import (
    binomial,
    gamma,
    multinomial,
    multivariate_normal,
    negative_binomial,
    normal,
    poisson,
    sample_variance,
)
from jaxbayes.families.exponential import ExponentialFamily

__all__ = [
    "ExponentialFamily",
    "binomial",
    "gamma",
    "multinomial",
    "multivariate_normal",
    "negative_binomial",
    "normal",
    "poisson",
    "sample_variance",
]


def __dir__() -> list[str]:
    return __all__
