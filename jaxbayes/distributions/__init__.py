"""Priors, noise models and closed-form posteriors."""

from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.beta import Beta, BetaPrime
from jaxbayes.distributions.conjugate import Conjugate
from jaxbayes.distributions.dirichlet import Dirichlet
from jaxbayes.distributions.gamma import Gamma, InverseGamma
from jaxbayes.distributions.normal import Normal
from jaxbayes.distributions.custom import Custom, ScaleMixture
from jaxbayes.distributions.exponential_tails import ExponentialPower, Laplace, Logistic
from jaxbayes.distributions.horseshoe import Horseshoe
from jaxbayes.distributions.student import Cauchy, StudentT
from jaxbayes.distributions.transformed import Transformed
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
    "Custom",
    "ScaleMixture",
    "ExponentialPower",
    "Laplace",
    "Logistic",
    "Horseshoe",
    "Cauchy",
    "StudentT",
    "Transformed",
]
