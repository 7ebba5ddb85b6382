"""What a caller asks of `fit`, apart from the arrays."""

from typing import Any, NamedTuple

from jaxbayes.inference.marginal.covariates import Terms
from jaxbayes.numerics.newton import Optimizer


class Request(NamedTuple):
    """The checked options of a fit."""

    prior: Any
    """A class, or a function from parameters to a distribution."""
    method: str
    fixed: tuple[str, ...]
    optimizer: Optimizer
    fit_noise: bool
    hyperprior: Any
    """A name or a function. A hyperprior that is a distribution goes with the arrays."""
    terms: Terms | None
    """What the columns of the covariates stand for."""
