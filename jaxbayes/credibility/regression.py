"""Hachemeister's regression credibility: each group has its own line, drawn from a collective."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core.precision import ArrayLike, as_array, public
from jaxbayes.core.programs import jit, jit_with
from jaxbayes.core.records import Node, static
from jaxbayes.credibility.between import METHODS, Level
from jaxbayes.credibility.experience import Experience, require_choice
from jaxbayes.credibility.grouping import ALL
from jaxbayes.credibility.premiums import VectorPremiums, void_invalid
from jaxbayes.credibility.vector import Estimates, Spread, Structure, VectorFit, finished, require_size
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import ratio, safe_sqrt
from jaxbayes.numerics.linear import diagonal, matmul, matvec, restrict

INTERCEPTS = ("origin", "barycentre", None)


class Basis(Node):
    """The design made orthonormal over all rows, in which the work is done whatever the units."""

    barycentre: jax.Array
    level: jax.Array
    """What is taken off every value."""
    whitening: jax.Array
    intercept: str | None = static()

    @classmethod
    def of(cls, rows: Experience, intercept: str | None) -> "Basis":
        """The basis for cleaned rows."""
        assert rows.covariates is not None
        share = ratio(rows.weight, rows.weight.sum(), 0).ravel()
        covariates = rows.covariates.reshape(len(share), -1)
        heaviest = share.argmax()
        level, first = lax.stop_gradient((rows.value.ravel()[heaviest], covariates[heaviest]))
        barycentre = first + matmul(share, covariates - first)
        if intercept is None:
            level, barycentre = jnp.zeros_like(level), jnp.zeros_like(barycentre)
        design = _with_intercept(covariates - barycentre, intercept)
        gram = matmul(design.T * share, design)
        if intercept is not None:
            gram = restrict(gram, jnp.arange(len(gram)) > 0)  # centring made it so, but for rounding
        return cls(barycentre, level, jnp.linalg.inv(jnp.linalg.cholesky(cov.nonsingular(gram))), intercept)

    def design(self, covariates: jax.Array) -> jax.Array:
        """Rows of the orthonormal design."""
        return matvec(self.whitening, _with_intercept(covariates - self.barycentre, self.intercept))

    @property
    def to_user(self) -> jax.Array:
        """The matrix that turns coefficients in this basis into those of the user's covariates."""
        matrix = self.whitening.T
        if self.intercept != "origin":
            return matrix
        return matrix.at[0].add(-matmul(self.barycentre, matrix[1:]))

    def coefficients(self, working: jax.Array) -> jax.Array:
        """Coefficients in the user's terms."""
        return matvec(self.to_user, working).at[..., 0].add(self.level)

    def premiums(self, working: VectorPremiums) -> VectorPremiums:
        """Premiums in the user's terms."""
        matrix = self.to_user
        lines = {name: self.coefficients(getattr(working, name)) for name in ("raw", "prior_mean", "mean")}
        credibility = cov.product(cov.product(matrix, working.credibility), jnp.linalg.inv(matrix))
        return finished(
            working.replace(**lines, credibility=credibility, mse=cov.sandwich(matrix, working.mse))
        )


class Prediction(NamedTuple):
    """Lines evaluated at some covariates, with shape (groups, *points)."""

    raw: jax.Array
    prior_mean: jax.Array
    mean: jax.Array
    sd: jax.Array


class RegressionFit(VectorFit):
    """What `hachemeister` returns. Coefficients are the intercept, then a slope for each covariate."""

    basis: Basis
    working: Structure
    """The structure parameters in the basis."""

    @property
    def barycentre(self) -> jax.Array:
        """The weighted mean of the covariates over all rows."""
        return self.basis.barycentre

    def predict(self, covariates: ArrayLike, premiums: VectorPremiums | None = None) -> Prediction:
        """The fitted groups' lines, or those of `premiums`, at covariates of shape (*points, covariates)."""
        points, count = as_array(covariates), self.barycentre.shape[-1]
        if count == 1 and np.ndim(points) < 2:
            points = np.array([points]) if isinstance(points, float) else points[..., None]
        if np.shape(points)[-1:] != (count,):
            raise ValueError(
                f"the last axis must hold {count} covariates, but the shape is {np.shape(points)}"
            )
        return public(_predict)(self.basis, self.premiums if premiums is None else premiums, points)

    def apply(
        self,
        value: ArrayLike,
        weight: ArrayLike = 1.0,
        *,
        covariates: ArrayLike,
        group: ArrayLike | None = None,
        groups: int | None = None,
    ) -> VectorPremiums:
        """The lines of other groups, with the structure parameters and the barycentre frozen."""
        rows = Experience.of(value, weight, group, groups, covariates=covariates)
        if (given := rows.covariate_count) != (fitted := self.barycentre.shape[-1]):
            raise ValueError(f"the fit has {fitted} covariates, but these rows have {given}")
        premiums = public(_apply)(self, rows)
        rows.report(premiums.status)
        return premiums


def hachemeister(
    value: ArrayLike,
    weight: ArrayLike = 1.0,
    *,
    covariates: ArrayLike,
    group: ArrayLike | None = None,
    groups: int | None = None,
    method: str | None = None,
    intercept: str | None = "origin",
) -> RegressionFit:
    """Regression credibility. `value`, `weight`, `group` and `groups` are as in `hierarchical`.

    Args:
        covariates: shape (*rows, covariates), which broadcasts against the values. A vector is one
            covariate.
        method: `unbiased` is the moment estimator. `iterative` is Hachemeister's pseudo-estimator,
            and the default except at the barycentre.
        intercept: at the `origin`, the covariance between groups is a full matrix. None takes the
            covariates as the whole design. At the `barycentre`, each coefficient of the orthogonalised
            design is shrunk on its own, which is sound only if groups share their covariates.

    Example:
        >>> value = [[1, 2, 4], [5, 5, 6], [2, 6, 9]]
        >>> fit = hachemeister(value, covariates=[1, 2, 3], intercept="barycentre")
        >>> fit.predict(4).mean.round(2)
        array([ 5.39,  6.41, 12.53])
    """
    method = method or ("unbiased" if intercept == "barycentre" else "iterative")
    require_choice("method", method, METHODS)
    require_choice("intercept", intercept, INTERCEPTS)
    rows = Experience.of(value, weight, group, groups, covariates=covariates)
    if not rows.covariate_count:
        raise ValueError("covariates must hold at least one covariate on their last axis")
    require_size(rows.covariate_count + (intercept is not None), "coefficients")
    fit = public(functools.partial(_fit, method=method, intercept=intercept))(rows)
    rows.report(fit.status)
    return fit


class _Lines(NamedTuple):
    """Each group's weighted least squares, in the basis."""

    coefficients: jax.Array
    information: jax.Array
    inverse: jax.Array
    """Of the information, on the coefficients that the group's rows determine."""
    known: jax.Array
    squares: jax.Array
    weight: jax.Array
    rows: jax.Array

    @classmethod
    def of(cls, rows: Experience, counted: jax.Array, basis: Basis) -> "_Lines":
        assert rows.covariates is not None
        design, value, grouping = basis.design(rows.covariates), rows.value - basis.level, rows.grouping
        weighted = rows.weight[..., None] * design
        information = grouping.total(weighted[..., :, None] * design[..., None, :])
        known = cov.independent(information)
        inverse = jnp.where(cov.outer(known), cov.inverse(restrict(information, known)), 0)
        coefficients = matvec(inverse, grouping.total(weighted * value[..., None]))
        residual = value - jnp.sum(design * grouping.spread(coefficients), axis=-1)
        squares, weight, count = grouping.totals(rows.weight * residual**2, rows.weight, counted)
        count = jnp.where(grouping.stray, jnp.nan, count)
        return cls(coefficients, information, inverse, known, squares, weight, count)

    def estimates(self, within: jax.Array, intercept: str | None) -> Estimates:
        complete = self.known.all(axis=-1)[:, None, None]
        reach = jnp.where(
            complete, cov.identity_like(self.inverse), cov.product(self.inverse, self.information)
        )
        noise = assumed = within * self.inverse
        if intercept == "barycentre":
            assumed = jnp.where(
                complete, cov.diagonal_matrix(ratio(within, diagonal(self.information), 0)), noise
            )
        return Estimates(self.coefficients, reach, noise, assumed, self.weight, jnp.isnan(self.rows))


@jit_with("method", "intercept")
def _fit(rows: Experience, method: str, intercept: str | None) -> RegressionFit:
    rows, counted = rows.cleaned()
    basis = Basis.of(rows, intercept)
    lines = _Lines.of(rows, counted, basis)
    df = lines.rows - lines.known.sum(axis=-1).astype(counted.dtype)
    separable = (df > 0).any()
    # Hachemeister averages the groups' residual variances, and does not pool them.
    averaged = ratio(ratio(lines.squares, df, 0).sum(), (df > 0).sum().astype(df.dtype), 0)
    scatter = Level((rows.value - basis.level).ravel(), rows.weight.ravel(), averaged, ALL).scatter()
    within = jnp.where(separable, averaged, scatter)

    estimates = lines.estimates(within, intercept)
    if intercept == "barycentre":
        weights = jnp.where(estimates.complete[:, None], diagonal(lines.information), 0)
        each = jax.vmap(lambda x, w: Level(x, w, within, ALL).between(method), 1)(lines.coefficients, weights)
        spread = Spread(
            cov.diagonal_matrix(each.variance), cov.diagonal_matrix(each.untruncated), jnp.array(True)
        )
    else:
        spread = estimates.spread(ratio(1, diagonal(lines.inverse).sum(axis=-1), 0), method)
    working, status = estimates.conclude(within, spread, separable)
    mse, between, untruncated = (
        cov.sandwich(basis.to_user, x) for x in (working.mse, working.between, working.untruncated)
    )
    structure = void_invalid(
        status, Structure(basis.coefficients(working.mean), mse, within, between, untruncated)
    )
    premiums = basis.premiums(estimates.premiums(working, status))
    return RegressionFit(*structure, premiums, status, method, basis, working)


@jit
def _apply(fit: RegressionFit, rows: Experience) -> VectorPremiums:
    estimates = _Lines.of(*rows.cleaned(), fit.basis).estimates(fit.within, fit.basis.intercept)
    return fit.basis.premiums(estimates.premiums(fit.working, fit.status))


@jit
def _predict(basis: Basis, premiums: VectorPremiums, points: jax.Array) -> Prediction:
    flat = points.reshape(-1, points.shape[-1])
    design = _with_intercept(
        flat - basis.barycentre if basis.intercept == "barycentre" else flat, basis.intercept
    )
    lines = [matmul(x, design.T) for x in (premiums.raw, premiums.prior_mean, premiums.mean)]
    sd = safe_sqrt(jnp.maximum(jnp.sum(matmul(premiums.mse, design.T) * design.T, axis=-2), 0))
    return Prediction(*(x.reshape(len(x), *points.shape[:-1]) for x in (*lines, sd)))


def _with_intercept(covariates: jax.Array, intercept: str | None) -> jax.Array:
    if intercept is None:
        return covariates
    return jnp.concatenate([jnp.ones_like(covariates[..., :1]), covariates], axis=-1)
