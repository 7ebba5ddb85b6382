"""Priors, noise models and closed-form posteriors."""

from jaxbayes.distributions.base import Distribution
from jaxbayes.distributions.beta import Beta, BetaPrime
from jaxbayes.distributions.conjugate import Conjugate
from jaxbayes.distributions.custom import Custom, ScaleMixture
from jaxbayes.distributions.dirichlet import Dirichlet
from jaxbayes.distributions.enriched import Enriched
from jaxbayes.distributions.exponential_tails import ExponentialPower, Laplace, Logistic
from jaxbayes.distributions.gamma import Gamma, InverseGamma
from jaxbayes.distributions.horseshoe import Horseshoe
from jaxbayes.distributions.layouts import AdaptiveShrinkage, Nonparametric, PointLaplace, PointNormal
from jaxbayes.distributions.location_scale import LocationScale, shape
from jaxbayes.distributions.mixture import Mixture
from jaxbayes.distributions.multivariate_normal import MultivariateNormal
from jaxbayes.distributions.normal import Normal
from jaxbayes.distributions.normal_wishart import NormalWishart
from jaxbayes.distributions.point_mass import PointMass
from jaxbayes.distributions.student import Cauchy, StudentT
from jaxbayes.distributions.transformed import Transformed
from jaxbayes.distributions.uniform import Uniform

__all__ = [
    "AdaptiveShrinkage",
    "Beta",
    "BetaPrime",
    "Cauchy",
    "Conjugate",
    "Custom",
    "Dirichlet",
    "Distribution",
    "Enriched",
    "ExponentialPower",
    "Gamma",
    "Horseshoe",
    "InverseGamma",
    "Laplace",
    "LocationScale",
    "Logistic",
    "Mixture",
    "MultivariateNormal",
    "Nonparametric",
    "Normal",
    "NormalWishart",
    "PointLaplace",
    "PointMass",
    "PointNormal",
    "ScaleMixture",
    "StudentT",
    "Transformed",
    "Uniform",
    "shape",
]


def __dir__() -> list[str]:
    return __all__
