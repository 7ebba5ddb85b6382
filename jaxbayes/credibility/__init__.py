"""Linear Bayes and credibility: estimators that need only means and variances."""

from jaxbayes.credibility.hierarchy import buhlmann, buhlmann_straub, hierarchical, james_stein
from jaxbayes.credibility.linear import (
    LinearEstimate,
    credibility_matrix,
    ericson,
    error_matrix,
    linear_estimate,
    prediction_error,
    time_constant,
    within_of_average,
)
from jaxbayes.credibility.moments import Moments, moments
from jaxbayes.credibility.multivariate import MultivariateFit, multivariate_buhlmann_straub
from jaxbayes.credibility.premiums import Premiums, VectorPremiums
from jaxbayes.credibility.regression import RegressionFit, hachemeister
from jaxbayes.credibility.response import ResponseEstimate, response_estimate
from jaxbayes.credibility.scalar import CredibilityFit

__all__ = [
    "CredibilityFit",
    "LinearEstimate",
    "Moments",
    "MultivariateFit",
    "Premiums",
    "RegressionFit",
    "ResponseEstimate",
    "VectorPremiums",
    "buhlmann",
    "buhlmann_straub",
    "credibility_matrix",
    "ericson",
    "error_matrix",
    "hachemeister",
    "hierarchical",
    "james_stein",
    "linear_estimate",
    "moments",
    "multivariate_buhlmann_straub",
    "prediction_error",
    "response_estimate",
    "time_constant",
    "within_of_average",
]


def __dir__() -> list[str]:
    return __all__
