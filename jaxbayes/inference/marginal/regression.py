"""Covariates in the mean of a conjugate prior: linear for normal data, log-linear or logistic for counts.

The prior's spread is the same for all rows: the variance of a normal, the shape of a gamma, and
alpha + beta of a beta.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes import distributions, likelihoods
from jaxbayes.core.layout import flatten, pad, padded_length
from jaxbayes.core.precision import epsilon
from jaxbayes.core.programs import jit, jit_with
from jaxbayes.core.records import is_traced, on_host
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions import Distribution
from jaxbayes.distributions.centred import Hyper
from jaxbayes.families.likelihood import ExponentialLikelihood
from jaxbayes.inference.bayes.predictive import hyper_on_line
from jaxbayes.inference.evidence import census, frequencies
from jaxbayes.inference.marginal.covariates import Basis, Terms, require_known_values
from jaxbayes.inference.marginal.dispersion import (
    DispersionObjective,
    Fixed,
    Options,
    Sums,
    derivatives,
    survey,
    taylor,
)
from jaxbayes.inference.marginal.search import search
from jaxbayes.inference.marginal.shortcuts import refine, spread_indices, take_rows
from jaxbayes.numerics import newton
from jaxbayes.numerics.elementary import expm1, log, log1p, safe_sqrt
from jaxbayes.numerics.linear import matmul

LINEAR_MODELS = (likelihoods.Normal, likelihoods.Poisson, likelihoods.Binomial)
_SAMPLE = 2**13


def pseudo_counts(data: ExponentialLikelihood, predictor: jax.Array) -> jax.Array:
    """The log of Jeffreys' prior for the log or logit of a mean: half an event, and half a failure."""
    return log(data.family.variance(predictor)) / 2


class RegressionObjective(DispersionObjective):
    """A point holds the coefficients of the basis, then u for a row whose mean is the pooled one."""

    basis: Basis
    design: jax.Array
    leverages: jax.Array
    """Each row's share of the coefficients. Those of one level of a category add up to one."""

    patience: ClassVar[int] = 30

    def value(self, point: jax.Array) -> jax.Array:
        return self._total(functools.partial(self._terms, self._row_sets()[0]), self._log_determinant, point)

    def expand(self, point: jax.Array) -> newton.Expansion:
        """Each row's Taylor polynomial stands in for it, so more coefficients cost only products."""
        here = self._split(point)
        rows = derivatives(functools.partial(self._terms, self._row_sets()[0]), *here)
        penalty = newton.expand(self._log_determinant, point[-1:]).polynomial(point[-1:])
        return newton.expand(functools.partial(self._total, taylor(rows, here), penalty), point)

    def information(self, point: jax.Array) -> jax.Array:
        hessian, is_u = self.expand(point).hessian, jnp.arange(len(point)) == len(point) - 1
        # Normal coefficients are orthogonal to the variance; this gives the usual least-squares errors.
        return jnp.where(is_u == is_u[:, None], hessian, 0) if self._is_normal else hessian

    def line(self, point: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The coefficients on the scale of the link, and the squared spread."""
        origin = self.data.support.to_line(self.chart.origin)
        coefficients = (point[:-1] * self.offset_unit).at[0].add(origin)
        return coefficients, self.squared_spread(self.hyper(point))

    def hyper(self, point: jax.Array) -> Hyper:
        """Of a row with average covariates."""
        return self.data.hyper_at(self.chart, point[0], self._dispersion(self._u_at(point[0], point[-1])))

    def prior(self, point: jax.Array) -> Distribution:
        coefficients, squared_spread = self.line(point)
        form = self.data.form
        return form.from_hyper(hyper_on_line(form, matmul(self.design, coefficients), squared_spread))

    def parameters(self, point: jax.Array) -> dict[str, Any]:
        coefficients, squared_spread = self.line(point)
        spread = {"scale" if self._is_normal else "spread": safe_sqrt(squared_spread)}
        return {"coefficients": self.basis.to_covariates(coefficients)} | spread

    def predictors(self, point: jax.Array) -> jax.Array:
        """The value, log or logit of each row's prior mean."""
        return matmul(self.design, self.line(point)[0])

    @property
    def _is_normal(self) -> bool:
        return isinstance(self.data, likelihoods.Normal)

    def _split(self, point: jax.Array) -> tuple[jax.Array, jax.Array]:
        offsets = matmul(self.design, point[:-1])
        return offsets, self._u_at(offsets, point[-1])

    def _u_at(self, offset: jax.Array, u: jax.Array) -> jax.Array:
        """A gamma keeps its shape, so its dispersion grows with its mean."""
        return log1p(expm1(u) * jnp.exp(offset)) if self.data.form is distributions.Gamma else u

    def _log_determinant(self, u: jax.Array) -> jax.Array:
        if not self.options.restricted:
            return jnp.zeros((), u.dtype)
        precisions = self._terms(self._row_sets()[0], jnp.zeros_like(u), u)[1]
        return jnp.linalg.slogdet(information_matrix(self.design, precisions))[1]

    def _total(
        self,
        terms: Callable[[jax.Array, jax.Array], Sums],
        log_determinant: Callable[[jax.Array], jax.Array],
        point: jax.Array,
    ) -> jax.Array:
        total = terms(*self._split(point))[0].sum() - log_determinant(point[-1:]) / 2
        if not self._is_normal:
            # A trace of an event keeps the coefficient of a category that has none finite.
            predictors = jnp.where(self.box.upper[0] > 0, self.predictors(point), 0)
            total += epsilon(point) ** 0.6 * jnp.sum(self.leverages * pseudo_counts(self.data, predictors))
        return -total / self.size


def information_matrix(design: jax.Array, precisions: jax.Array) -> jax.Array:
    """Xᵀ W X for flat rows, with ones on the diagonal for columns that nothing informs."""
    matrix = matmul(design.T * precisions, design)
    return matrix + jnp.diag(jnp.diagonal(matrix) == 0)


def regression_objective(
    data: ExponentialLikelihood,
    weights: jax.Array | None,
    matrix: jax.Array,
    terms: Terms,
    held: Fixed | None,
    options: Options,
    cells_per_row: int = 1,
) -> RegressionObjective:
    """The objective for these covariates, which must not be collinear."""
    if not isinstance(data, LINEAR_MODELS):
        raise ValueError("covariates need Normal, Poisson or Binomial data and their conjugate prior")
    if (
        not held
        or held.centre is not None
        or (held.dispersion is not None and data.form is distributions.Gamma)
    ):
        raise ValueError("with covariates, only the dispersion of a Normal or a Beta can be fixed")
    if not is_traced(data):
        require_known_values(matrix, terms, is_present(data))
    data, weights = flatten((data, weights), data.batch_shape)
    matrix = matrix.reshape(data.batch_shape[0], -1)
    if on_host((data, weights, matrix)):
        length = padded_length(len(matrix), cells_per_row)
        data, weights, matrix = pad(data, length), pad(weights, length, 0), pad(matrix, length)
    objective, counts = _set_up(survey(data, weights, held, options), matrix, terms)
    objective.basis.require_independent(matrix, counts)
    return objective


def search_regression(
    objective: RegressionObjective, optimizer: newton.Optimizer
) -> tuple[newton.Minimum, jax.Array | float]:
    """`search`, by way of a sample if the rows are many."""
    if (count := len(objective.design)) > 4 * _SAMPLE and optimizer is None and not is_traced(objective):
        rows = objective.data, objective.weights, objective.design, objective.leverages
        data, weights, design, leverages = take_rows(rows, spread_indices(count, _SAMPLE))
        size = census(data, weights)[0]
        sample = objective.replace(data=data, weights=weights, design=design, leverages=leverages, size=size)
        if size and not objective.status and (refined := refine(sample, objective, _SAMPLE)):
            return refined[1], 0.0
    return search(objective, optimizer)


@jit
def is_present(data: likelihoods.Likelihood) -> jax.Array:
    """Which rows need their covariates."""
    return ~data.absent


def design_for(basis: Basis, matrix: jax.Array, absent: jax.Array) -> jax.Array:
    """The design. A row that has neither data nor covariates counts as an average one."""
    return basis.design(jnp.where(~jnp.isfinite(matrix) & absent[..., None], basis.centre, matrix))


@jit_with("terms")
def _set_up(
    plain: DispersionObjective, matrix: jax.Array, terms: Terms
) -> tuple[RegressionObjective, jax.Array]:
    counts = lax.stop_gradient(frequencies(plain.data, plain.weights))
    known = jnp.isfinite(matrix).all(axis=1)
    basis = Basis.of(matrix, jnp.where(known, counts, 0), terms)
    design = basis.design(jnp.where(known[:, None], matrix, basis.centre))
    invalid = ((counts > 0) & ~known).any() | (basis.redundant.any() & counts.any())
    saturated = (counts.sum() <= design.shape[1]) & (plain.held.dispersion is None)

    largest = lax.stop_gradient(jnp.max(jnp.where(counts[:, None] > 0, abs(design), 1), axis=0))
    reach = jnp.where(invalid, 0, jnp.full_like(largest, plain.box.upper[0]))
    top = jnp.where(saturated | invalid, 0, plain.box.upper[-1])
    box = newton.Box(
        jnp.append(-reach, 0),
        jnp.append(reach, top),
        jnp.append(plain.data.centre_step / jnp.maximum(largest, 1), 1),
    )
    status = plain.status | flag(saturated, Status.UNIDENTIFIED) | flag(invalid, Status.INVALID)
    inverse = jnp.linalg.inv(information_matrix(design, counts))
    leverages = counts * jnp.sum(matmul(design, inverse) * design, axis=1)
    fields = vars(plain) | {"box": box, "status": status, "top": jnp.minimum(plain.top, top)}
    return RegressionObjective.unchecked(**fields, basis=basis, design=design, leverages=leverages), counts
