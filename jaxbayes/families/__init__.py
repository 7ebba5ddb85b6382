"""Exponential families: the built-in ones, and the class that makes more."""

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
