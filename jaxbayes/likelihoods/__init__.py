"""Data with their sampling model, one row per group."""

from jaxbayes.families.likelihood import Likelihood
from jaxbayes.likelihoods.binomial import Binomial
from jaxbayes.likelihoods.combined import Combined
from jaxbayes.likelihoods.gamma import Gamma, Variance
from jaxbayes.likelihoods.location import Location
from jaxbayes.likelihoods.multinomial import Multinomial
from jaxbayes.likelihoods.multivariate_normal import MultivariateNormal
from jaxbayes.likelihoods.negative_binomial import NegativeBinomial
from jaxbayes.likelihoods.normal import Normal
from jaxbayes.likelihoods.normal_sample import NormalSample
from jaxbayes.likelihoods.poisson import Poisson
from jaxbayes.likelihoods.tweedie import Tweedie

__all__ = [
    "Binomial",
    "Combined",
    "Gamma",
    "Likelihood",
    "Location",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "NormalSample",
    "Poisson",
    "Tweedie",
    "Variance",
]


def __dir__() -> list[str]:
    return __all__
