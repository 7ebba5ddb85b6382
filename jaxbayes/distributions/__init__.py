"""Priors, noise models and closed-form posteriors."""

from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.beta import Beta, BetaPrime
from jaxbayes.distributions.conjugate import Conjugate
from jaxbayes.distributions.dirichlet import Dirichlet
from jaxbayes.distributions.gamma import Gamma, InverseGamma
from jaxbayes.distributions.location_scale import Normal
from jaxbayes.distributions.multivariate_normal import MultivariateNormal

__all__ = [
    "Beta",
    "BetaPrime",
    "Conjugate",
    "Dirichlet",
    "Distribution",
    "Gamma",
    "InverseGamma",
    "MultivariateNormal",
    "Normal",
]
