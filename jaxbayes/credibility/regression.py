"""Hachemeister's regression credibility: each group has its own line, drawn from a collective."""

from typing import NamedTuple

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.loops import cond
from jaxbayes.core.precision import ArrayLike, as_array, uncompiled
from jaxbayes.core.programs import jit_on_device, static_in
from jaxbayes.core.records import Node, integers, static
from jaxbayes.credibility.between import METHODS, Level
from jaxbayes.credibility.boundary import require_choice
from jaxbayes.credibility.experience import Experience
from jaxbayes.credibility.grouping import ALL, Grouping, group_rows
from jaxbayes.credibility.premiums import VectorPremiums
from jaxbayes.credibility.uncertainty import Adjusted, CredibilityEstimates
from jaxbayes.credibility.vector import OwnEstimates, Parameters, Spread, VectorFit, finished, require_size
from jaxbayes.inference.marginal.covariates import Basis
from jaxbayes.inference.predictor import nan_if_invalid
from jaxbayes.numerics import covariance as cov
from jaxbayes.numerics.elementary import ratio, safe_sqrt
from jaxbayes.numerics.linear import diagonal, matmul, matvec, restrict

INTERCEPTS = ("origin", "barycentre", None)


class Coordinates(Node):
    """The working coordinates, which make a fit free of units: an orthonormal design, and shifted values."""

    basis: Basis
    level: jax.Array
    """What is taken off every value."""
    intercept: str | None = static()

    @classmethod
    def of(cls, rows: Experience, intercept: str | None) -> Coordinates:
        """For cleaned rows. A redundant covariate stays as it is, for each group to leave out."""
        assert rows.covariates is not None
        weight, centred = rows.weight.ravel(), intercept is not None
        basis = Basis.of(rows.covariates.reshape(len(weight), -1), weight, centred=centred)
        rotation = xp.where(cov.diagonal_matrix(basis.redundant), 1, basis.rotation)
        return cls(basis.replace(rotation=rotation), rows.origin() * float(centred), intercept)

    def design(self, covariates: jax.Array) -> jax.Array:
        """Rows of the orthonormal design."""
        return self.basis.design(covariates)[..., int(self.intercept is None) :]

    @property
    def to_user(self) -> jax.Array:
        """The matrix that turns working coefficients into those of the user's covariates."""
        centre, skip = self.basis.centre * float(self.intercept == "origin"), int(self.intercept is None)
        identity = xp.eye(len(centre) + 1, dtype=centre.dtype)
        return self.basis.replace(centre=centre).to_covariates(identity).T[skip:, skip:]

    def coefficients(self, working: jax.Array) -> jax.Array:
        """Coefficients in the user's terms."""
        return matmul(working, self.to_user.T) + self.level * cov.identity_like(working)[0]

    def premiums(self, working: VectorPremiums) -> VectorPremiums:
        """Premiums in the user's terms."""
        matrix = self.to_user
        lines = {name: self.coefficients(getattr(working, name)) for name in ("raw", "prior_mean", "mean")}
        credibility = cov.product(cov.product(matrix, working.credibility), cov.whitening(matrix.T).T)
        errors = {name: cov.sandwich(matrix, getattr(working, name)) for name in ("mse", "adjusted_mse")}
        # Of the coefficients, only an intercept at the barycentre is a mean of the values.
        is_mean = (np.arange(len(matrix)) == 0) & (self.intercept == "barycentre")
        nonnegative = working.nonnegative & is_mean
        return finished(working.replace(**lines, **errors, credibility=credibility, nonnegative=nonnegative))


class Prediction(CredibilityEstimates):
    """Lines evaluated at some covariates, with shape (groups, *points)."""

    raw: jax.Array
    prior_mean: jax.Array
    mean: jax.Array
    plugin_sd: jax.Array
    sd: jax.Array
    df: jax.Array
    nonnegative: jax.Array = integers()


class RegressionFit(VectorFit):
    """What `hachemeister` returns. Coefficients are the intercept, then a slope for each covariate.

    Attributes:
        collective_mean: the credibility-weighted mean of the groups' coefficients.
        collective_mse: its error matrix.
        within: the variance of a value with unit weight around its group's line.
        status: the fit's `Status` flags.
        method: the estimator of `between`.

    Example:
        >>> value = [[1, 2, 4], [5, 5, 6], [2, 6, 9]]
        >>> credibility.hachemeister(value, covariates=[1, 2, 3], intercept="barycentre").barycentre
        array([2.])
    """

    coordinates: Coordinates
    working: Parameters
    """The structure parameters in those coordinates."""

    documented = "apply barycentre predict"

    @property
    def barycentre(self) -> jax.Array:
        """The weighted mean of the covariates over all rows."""
        return self.coordinates.basis.centre

    def predict(
        self, covariates: ArrayLike, premiums: VectorPremiums | None = None, *, group: ArrayLike | None = None
    ) -> Prediction:
        """The fitted groups' lines, or those of `premiums`, at covariates of shape (*points, covariates).

        With `group`, the points are a flat list, and each is evaluated only on the line of its own group.
        """
        points, count = as_array(covariates), self.barycentre.shape[-1]
        if count == 1 and np.ndim(points) < 2:
            points = np.array([points]) if isinstance(points, float) else points[..., None]
        if np.shape(points)[-1:] != (count,):
            raise ValueError(
                f"the last axis must hold {count} covariates, but the shape is {np.shape(points)}"
            )
        lines = self.premiums if premiums is None else premiums
        grouping = None if group is None else group_rows(group, len(lines.mean))
        if group is not None and np.shape(group) != np.shape(points)[:-1]:
            raise ValueError(f"group needs an index for each point, but has shape {np.shape(group)}")
        return _predict(self.coordinates, self.adjusted, lines, points, grouping)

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
        return rows.estimate(_apply, self)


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
    """Regression credibility.

    Args:
        value, weight, group, groups: as in `hierarchical`.
        covariates: shape (*rows, covariates), which broadcasts against the values. A vector is one
            covariate.
        method: `unbiased` is the moment estimator. `iterative` is Hachemeister's pseudo-estimator,
            and the default except at the barycentre.
        intercept: at the `origin`, the covariance between groups is a full matrix. None takes the
            covariates as the whole design. At the `barycentre`, each coefficient of the orthogonalised
            design is shrunk on its own, which is sound only if groups share their covariates.

    Example:
        >>> value = [[1, 2, 4], [5, 5, 6], [2, 6, 9]]
        >>> fit = credibility.hachemeister(value, covariates=[1, 2, 3], intercept="barycentre")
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
    return rows.estimate(_fit, method=method, intercept=intercept)


class _Lines(NamedTuple):
    """Each group's weighted least squares, in working coordinates."""

    coefficients: jax.Array
    information: jax.Array
    inverse: jax.Array
    """Of the information, on the coefficients that the group's rows determine."""
    known: jax.Array
    squares: jax.Array
    weight: jax.Array
    rows: jax.Array

    @classmethod
    def of(cls, rows: Experience, counted: jax.Array, coordinates: Coordinates) -> _Lines:
        assert rows.covariates is not None
        design, value = coordinates.design(rows.covariates), rows.value - coordinates.level
        grouping = rows.grouping
        weighted = rows.weight[..., None] * design
        information = grouping.total(weighted[..., :, None] * design[..., None, :])
        known = cov.independent(information)
        inverse = xp.where(cov.outer(known), cov.inverse(restrict(information, known)), 0)
        coefficients = matvec(inverse, grouping.total(weighted * value[..., None]))
        residual = value - xp.sum(design * grouping.spread(coefficients), axis=-1)
        squares, weight, count = grouping.totals(rows.weight * residual**2, rows.weight, counted)
        count = xp.where(grouping.stray, np.nan, count)
        return cls(coefficients, information, inverse, known, squares, weight, count)

    def within(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The plain average of the groups' residual variances, its degrees of freedom, and whether it exists.

        The degrees of freedom are Satterthwaite's where the variances differ by more than chance.
        """
        df = self.rows - self.known.sum(axis=-1).astype(self.rows.dtype)
        own, count = ratio(self.squares, df, 0), (df > 0).sum().astype(df.dtype)
        average = ratio(own.sum(), count, 0)
        scatter = xp.sum(xp.where(df > 0, ratio(own, average, 1) - 1, 0) ** 2)
        inverse_df = xp.maximum(ratio(scatter, 2 * count * (count - 1), 0), ratio(1, df.sum(), 1))
        return average, 1 / inverse_df, count > 0

    def estimates(self, within: jax.Array, intercept: str | None) -> OwnEstimates:
        complete = self.known.all(axis=-1)[:, None, None]
        reach = xp.where(
            complete, cov.identity_like(self.inverse), cov.product(self.inverse, self.information)
        )
        noise = assumed = within * self.inverse
        if intercept == "barycentre":
            assumed = xp.where(
                complete, cov.diagonal_matrix(ratio(within, diagonal(self.information), 0)), noise
            )
        return OwnEstimates(self.coefficients, reach, noise, assumed, self.weight, xp.isnan(self.rows))


@static_in(jit_on_device, "method", "intercept")
def _fit(rows: Experience, method: str, intercept: str | None) -> RegressionFit:
    rows, counted = rows.cleaned()
    coordinates = Coordinates.of(rows, intercept)
    lines = _Lines.of(rows, counted, coordinates)
    averaged, within_df, separable = lines.within()
    single = Level((rows.value - coordinates.level).ravel(), rows.weight.ravel(), averaged, ALL)
    within = cond(separable, lambda: averaged, single.scatter)

    estimates = lines.estimates(within, intercept)
    if intercept == "barycentre":
        weights = xp.where(estimates.complete[:, None], diagonal(lines.information), 0)
        pairs = zip(lines.coefficients.T, weights.T, strict=True)
        each = [Level(value, weight, within, ALL).between(method, within_df)[:2] for value, weight in pairs]
        between, untruncated = (cov.diagonal_matrix(xp.stack(x)) for x in zip(*each, strict=True))
        spread = Spread(between, untruncated, np.True_)
    else:
        spread = estimates.spread(ratio(1, diagonal(lines.inverse).sum(axis=-1), 0), method)
    working, status = estimates.conclude(within, spread, separable)
    mse, between, untruncated = (
        cov.sandwich(coordinates.to_user, x) for x in (working.mse, working.between, working.untruncated)
    )
    adjusted = estimates.adjusted(working.between, within_df, (rows.value >= 0).all())
    structure = coordinates.coefficients(working.mean), mse, within, between, untruncated, adjusted
    premiums = coordinates.premiums(estimates.premiums(working, adjusted, status))
    return RegressionFit(*nan_if_invalid(status, structure), premiums, status, method, coordinates, working)


@jit_on_device
def _apply(rows: Experience, fit: RegressionFit) -> VectorPremiums:
    estimates = _Lines.of(*rows.cleaned(), fit.coordinates).estimates(fit.within, fit.coordinates.intercept)
    return fit.coordinates.premiums(estimates.premiums(fit.working, fit.adjusted, fit.status))


@uncompiled
def _predict(
    coordinates: Coordinates,
    adjusted: Adjusted,
    premiums: VectorPremiums,
    points: jax.Array,
    grouping: Grouping | None,
) -> Prediction:
    centre = coordinates.basis.centre * float(coordinates.intercept == "barycentre")
    plain = coordinates.replace(basis=Basis(centre, cov.identity_like(centre), ()))
    design = plain.design(points.reshape(-1, points.shape[-1]))
    # The axes are groups, points and coefficients.
    chosen, design = (slice(None), design[None]) if grouping is None else (grouping.index, design[:, None])
    lines = [
        matvec(design, x[chosen])
        for x in xp.broadcast_arrays(premiums.raw, premiums.prior_mean, premiums.mean)
    ]
    plugin_sd, sd = [
        safe_sqrt(xp.maximum(xp.sum(matvec(mse[chosen][:, None], design) * design, axis=-1), 0))
        for mse in (premiums.mse, premiums.adjusted_mse)
    ]
    columns = xp.broadcast_arrays(
        *lines, plugin_sd, xp.maximum(sd, plugin_sd), premiums.df[chosen], adjusted.nonnegative
    )
    shape = points.shape[:-1] if grouping is None else ()
    return Prediction(*(x.reshape(len(x), *shape) for x in columns))
