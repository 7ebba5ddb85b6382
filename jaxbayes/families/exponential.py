"""An exponential family, defined by its log-normaliser."""

import inspect
import math
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxbayes.core.precision import ArrayLike
from jaxbayes.families.normalizer import Function
from jaxbayes.families.observed import Observed
from jaxbayes.families.prior import ConjugateFamily, Pairwise
from jaxbayes.numerics.support import Support


class ExponentialFamily(ConjugateFamily):
    """The family with density h(x) exp(η·x - A(η)).

    Args:
        log_normalizer: A(η), for one η, in `jax.numpy`.
        log_base_measure: log h, as a function of the `total` of `weight` observations. It only
            adds a constant to log likelihoods, so it may be left out.
        domain: the interval in which η, or each of its components, lies.
        event_ndim: 0 if η is a scalar, 1 if it is a vector. By default it is read from A.
        link: the inverse of the mean function. By default it is found numerically.
        log_prior_normalizer: for a vector family, log ∫ exp(η·x₀ - n₀ A(η)) dη as a function of
            (x₀, n₀). A scalar family gets it by quadrature.

    Example:
        >>> poisson = jb.ExponentialFamily(jnp.exp)
        >>> float(poisson.mean(0.0)), float(poisson.variance(0.0))
        (1.0, 1.0)
    """

    documented = (
        "domain event_ndim from_log_c link log_base_measure log_normalizer log_prior_normalizer mean natural "
        "observe variance variance_coefficients"
    )

    def __init__(
        self,
        log_normalizer: Function,
        log_base_measure: Pairwise | None = None,
        domain: tuple[float, float] = (-math.inf, math.inf),
        *,
        event_ndim: int | None = None,
        link: Function | None = None,
        log_prior_normalizer: Pairwise | None = None,
    ) -> None:
        low, high = map(float, domain)
        if not low < high:
            raise ValueError(f"domain must be an interval (low, high), but got {domain}")
        if event_ndim not in (None, 0, 1):
            raise ValueError(f"event_ndim must be 0 or 1, but got {event_ndim}")
        if log_base_measure is not None:
            try:
                inspect.signature(log_base_measure).bind("total", "weight")
            except TypeError:
                raise TypeError("log_base_measure must take two arguments: total and weight") from None
        vars(self).update(
            log_normalizer=log_normalizer,
            log_base_measure=log_base_measure,
            domain=Support(low, high),
            event_ndim=_event_ndim(log_normalizer) if event_ndim is None else event_ndim,
            link=link,
            log_prior_normalizer=log_prior_normalizer,
        )

    @classmethod
    def from_log_c(
        cls,
        log_c: Function,
        log_base_measure: Pairwise | None = None,
        domain: tuple[float, float] = (-math.inf, math.inf),
        **options: Any,
    ) -> Self:
        """The family that Fienberg writes as a(x) exp(-θ·x) / c(θ), with `domain` that of θ (F4.1).

        Its methods still take η, which is -θ.
        """
        return cls(lambda eta: log_c(-eta), log_base_measure, (-domain[1], -domain[0]), **options)

    def observe(self, total: ArrayLike, weight: ArrayLike = 1.0) -> Observed:
        """Data from this family: in each row, the sum of `weight` observations."""
        return Observed(self, total, weight)


def _event_ndim(log_normalizer: Function) -> int:
    """A takes vectors if it rejects a scalar, or if it reduces a vector of any length to one."""

    def returns_scalar(shape: tuple[int, ...]) -> bool:
        try:
            return bool(jax.eval_shape(log_normalizer, jax.ShapeDtypeStruct(shape, jnp.float32)).shape == ())
        except TypeError, ValueError, IndexError:
            return False

    return int(not returns_scalar(()) or returns_scalar((97,)))
