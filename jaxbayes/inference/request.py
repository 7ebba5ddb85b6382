"""What a caller asks of `fit`, checked."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core.precision import ArrayLike, as_array
from jaxbayes.core.records import Node, is_traced, static
from jaxbayes.core.rules import enforce, non_negative
from jaxbayes.distributions import (
    Dirichlet,
    Distribution,
    LocationScale,
    Mixture,
    MultivariateNormal,
    Transformed,
)
from jaxbayes.distributions.layouts import Layout
from jaxbayes.inference.bayes.hierarchy import NAMED_HYPERPRIORS, Hyperprior, HyperpriorLike
from jaxbayes.inference.engines.choose import refuse_likelihood_as_prior, require_likelihood
from jaxbayes.inference.marginal.conjugate import SCALAR_MODELS
from jaxbayes.inference.marginal.covariates import Terms, encode, require_known_values, terms_of
from jaxbayes.inference.predictor import absent_rows
from jaxbayes.likelihoods import Likelihood
from jaxbayes.numerics.newton import Optimizer
lazy from jaxbayes.inference.learned.fit import require_suitable

type Prior = type[Distribution | Layout] | Distribution | Layout | Callable[[Any], Distribution]
type NameOrNames = str | Sequence[str]

_METHODS = ("bayes", "ml", "reml", "moments")


class Request(Node):
    """The arguments of `fit`, as one record to which the precision rule applies."""

    data: Any
    weights: jax.Array | None
    given: Any
    """The prior, if it is an instance or a layout."""
    params: Any
    covariates: jax.Array | None
    hyperprior: Hyperprior
    kind: Any = static()
    """The prior's class, or the function that gives it."""
    method: str = static()
    fixed: tuple[str, ...] = static()
    optimizer: Optimizer = static()
    fit_noise: bool = static()
    terms: Terms | None = static()
    """What the columns of the covariates stand for."""

    @classmethod
    def checked(
        cls,
        data: Likelihood,
        prior: Prior,
        method: str | None,
        hyperprior: HyperpriorLike,
        covariates: Any,
        weights: ArrayLike | None,
        fixed: NameOrNames,
        params: Any,
        optimizer: Optimizer,
        fit_noise: bool,
        trend: NameOrNames,
        spread: NameOrNames,
    ) -> Request:
        """Fill in the defaults, and raise for arguments that make no sense together."""
        require_likelihood(data)
        if 0 in data.batch_shape:
            raise ValueError("there are no rows to fit")
        if method not in (None, *_METHODS):
            raise ValueError(f"method must be one of {', '.join(_METHODS)}, but got {method!r}")
        kind, given = _split(prior, params)
        names, trend, spread = ((x,) if isinstance(x, str) else tuple(x) for x in (fixed, trend, spread))
        counts = None if weights is None else checked_weights(weights, data)
        matrix, terms = _encoded(covariates, data, counts, trend, spread)
        is_bayes = hyperprior is not None or (
            optimizer is None and _has_hyperprior(data, kind, names, fit_noise)
        )
        is_bayes = is_bayes or (isinstance(given, Layout | Mixture) and isinstance(kind, type))
        request = cls(
            data=data,
            weights=counts,
            given=given,
            params=params,
            covariates=matrix,
            hyperprior=_checked_hyperprior(_default_hyperprior(data) if hyperprior is None else hyperprior),
            kind=kind,
            method=method or ("bayes" if is_bayes else "ml"),
            fixed=names,
            optimizer=optimizer,
            fit_noise=fit_noise,
            terms=terms,
        )
        if request.is_learned:
            request._require_no_options(hyperprior)
            require_suitable(data, given)
        else:
            request._require_consistent(hyperprior)
        return request

    @property
    def is_learned(self) -> bool:
        """Whether the prior is a layout, or a mixture to reweight."""
        return isinstance(self.kind, type) and isinstance(self.given, Layout | Mixture)

    def _require_no_options(self, hyperprior: HyperpriorLike) -> None:
        options = {
            "hyperprior": hyperprior is not None,
            "method": self.method not in ("bayes", "ml"),
            "fixed": self.fixed,
            "covariates": self.terms is not None,
            "optimizer": self.optimizer,
            "fit_noise": self.fit_noise,
        }
        if name := next((name for name, is_given in options.items() if is_given), None):
            raise ValueError(f"{self.kind.__name__} is learned from the data, and cannot take this {name}")

    def _require_consistent(self, hyperprior: HyperpriorLike) -> None:
        named, repeats = isinstance(self.kind, type), isinstance(self.data, likelihoods.Location)
        if self.fixed and not (named and self.given is not None):
            raise ValueError("fixed needs a prior that is an instance, to take the values from")
        if repeats and np.ndim(self.data.y) < 2:
            raise ValueError("fit needs y with one row per group; for one observation each, pass y[:, None]")
        if self.fit_noise and not (named and repeats and np.size(self.data.noise.scale) == 1):
            raise ValueError(
                "fit_noise needs Location data with one noise scale, and a prior with a loc and a scale"
            )
        if self.method != "bayes" and hyperprior is not None:
            raise ValueError(f"{self.method} takes no hyperprior; use method='bayes'")
        if self.method == "bayes" and self.optimizer is not None:
            raise ValueError("bayes takes no optimizer; use method='ml'")


def _encoded(
    covariates: Any, data: Likelihood, weights: Any, trend: tuple[str, ...], spread: tuple[str, ...]
) -> tuple[Any, Terms | None]:
    """The matrix of the covariates, and its terms."""
    if covariates is None:
        if trend or spread:
            raise ValueError("trend and spread name covariates, but there are none")
        return None, None
    # Traced data cannot say which rows are empty.
    present = np.ones(data.batch_shape, bool) if is_traced(data) else ~absent_rows(data)
    counts = present if weights is None or not trend else present * weights
    matrix = encode(covariates, data.batch_shape, terms := terms_of(covariates, counts, trend, spread))
    if not is_traced(data):
        require_known_values(matrix, terms, present)
    return matrix, terms


def _split(prior: Any, params: Any) -> tuple[Any, Any]:
    """The prior's class or function, and its instance if there is one."""
    refuse_likelihood_as_prior(prior)
    is_function = not isinstance(prior, type | Distribution | Layout)
    if is_function and not callable(prior):
        raise TypeError(f"prior must be a distribution, its class or a function, but got {prior!r}")
    if is_function != (params is not None):
        raise ValueError("params must be given if, and only if, the prior is a function")
    if is_function:  # it can close over tracers, and they decide the precision like any other
        return prior, example if is_traced(example := prior(params)) else None
    if isinstance(prior, type):
        return prior, prior() if issubclass(prior, Layout) else None
    return type(prior), prior


def _has_hyperprior(data: Likelihood, kind: Any, fixed: tuple[str, ...], fit_noise: bool) -> bool:
    """Such a prior defaults to `bayes`, because plug-in intervals are too short with few groups."""
    if isinstance(data, likelihoods.MultivariateNormal):
        return kind is MultivariateNormal
    if isinstance(data, likelihoods.Multinomial):
        return kind is Dirichlet and set(fixed) <= set(Dirichlet.centre_names)
    if not isinstance(kind, type) or data.event_shape:
        return False
    if isinstance(data, SCALAR_MODELS) and kind is data.form:
        return set(fixed) <= {*kind.centre_names, *kind.dispersion_names}
    return issubclass(kind, LocationScale | Transformed) and (fit_noise or not {"loc", "scale"} <= set(fixed))


def _default_hyperprior(data: Likelihood) -> str:
    """For shares, a heavier tail would put the lower end of a rare category at zero."""
    return "uniform-shrinkage" if isinstance(data, likelihoods.Multinomial) else "strawderman"


def _checked_hyperprior(hyperprior: HyperpriorLike) -> Hyperprior:
    if isinstance(hyperprior, Distribution) and not (hyperprior.batch_shape or hyperprior.event_shape):
        return Hyperprior(hyperprior, None, None)
    if callable(hyperprior) and not isinstance(hyperprior, type):
        return Hyperprior(None, None, hyperprior)
    if isinstance(hyperprior, str) and hyperprior in NAMED_HYPERPRIORS:
        return Hyperprior(None, hyperprior, None)
    raise ValueError(
        f"hyperprior must be {', '.join(NAMED_HYPERPRIORS)}, one distribution such as Cauchy(scale=5), "
        f"or a function, but got {hyperprior!r}"
    )


def checked_weights(given: ArrayLike, data: Likelihood) -> jax.Array:
    """Raise unless they are frequencies of these rows."""
    shape = np.shape(weights := as_array(given))
    if len(shape) > len(data.batch_shape) or any(
        n not in (1, m) for n, m in zip(shape[::-1], data.batch_shape[::-1], strict=False)
    ):
        raise ValueError(f"weights of shape {shape} do not match rows of shape {data.batch_shape}")
    enforce(non_negative("weights", weights))
    return weights
