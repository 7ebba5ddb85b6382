"""Bühlmann-Straub for several outcomes at once, with a full credibility matrix."""

import jax
import numpy as np

from jaxbayes.core import xp
from jaxbayes.core.loops import cond
from jaxbayes.core.precision import ArrayLike
from jaxbayes.core.programs import jit_on_device, static_in
from jaxbayes.credibility.between import METHODS
from jaxbayes.credibility.boundary import require_choice
from jaxbayes.credibility.experience import Experience
from jaxbayes.credibility.premiums import VectorPremiums
from jaxbayes.credibility.vector import OwnEstimates, Parameters, VectorFit, finished, require_size
from jaxbayes.inference.predictor import nan_if_invalid
from jaxbayes.numerics.covariance import identity_like
from jaxbayes.numerics.elementary import ratio
from jaxbayes.numerics.linear import matmul


class MultivariateFit(VectorFit):
    """What `multivariate_buhlmann_straub` returns. `within` is a matrix.

    Attributes:
        collective_mean: the credibility-weighted mean of all groups.
        collective_mse: its error matrix.
        within: the covariance of a row with unit weight around its group's mean.
        status: the fit's `Status` flags.
        method: the estimator of the covariances.

    Example:
        >>> value = [[[1, 2], [3, 1]], [[5, 8], [7, 9]], [[9, 2], [11, 4]]]
        >>> credibility.multivariate_buhlmann_straub(value).collective_mean.round(2)
        array([6.  , 4.33])
    """

    documented = "apply"

    def apply(
        self,
        value: ArrayLike,
        weight: ArrayLike = 1.0,
        *,
        group: ArrayLike | None = None,
        groups: int | None = None,
    ) -> VectorPremiums:
        """The premiums of other groups, with the structure parameters frozen."""
        rows = Experience.of(value, weight, group, groups, vectors=True)
        if (given := rows.value.shape[-1]) != (fitted := self.between.shape[-1]):
            raise ValueError(f"the fit has {fitted} outcomes, but value has {given}")
        return rows.estimate(_apply, self)


def multivariate_buhlmann_straub(
    value: ArrayLike,
    weight: ArrayLike = 1.0,
    *,
    group: ArrayLike | None = None,
    groups: int | None = None,
    method: str = "unbiased",
) -> MultivariateFit:
    """Credibility for vectors, where each outcome borrows strength from the others.

    Args:
        value: as in `hierarchical`, with the outcomes on a last axis. A row with any NaN is absent.
        weight: one for all outcomes of a row.
        group, groups: as in `hierarchical`.
        method: `unbiased` or `iterative`, as in `hachemeister`.

    Example:
        >>> value = [[[1, 2], [3, 1]], [[5, 8], [7, 9]], [[9, 2], [11, 4]]]
        >>> credibility.multivariate_buhlmann_straub(value).posterior().mean[0].round(2)
        array([2.27, 1.65])
    """
    require_choice("method", method, METHODS)
    rows = Experience.of(value, weight, group, groups, vectors=True)
    require_size(rows.value.shape[-1], "outcomes")
    return rows.estimate(_fit, method=method)


@static_in(jit_on_device, "method")
def _fit(rows: Experience, method: str) -> MultivariateFit:
    origin, size = rows.origin(), rows.value.shape[-1]
    rows, counted = rows.cleaned()
    nonnegative = (rows.value >= 0).reshape(-1, size).all(axis=0)
    rows = rows.replace(value=rows.value - origin)
    weight, mean, count = _averages(rows, counted)

    def covariance(centre: jax.Array, df: jax.Array) -> jax.Array:
        residual = (rows.value - centre).reshape(-1, size)
        return ratio(matmul(residual.T * rows.weight.ravel(), residual), df, 0)

    df = xp.maximum(count - 1, 0).sum()
    overall = ratio(matmul(weight, mean), weight.sum(), 0)
    # Without a repeated row, noise cannot be told from real differences, so all spread counts as noise.
    within = cond(
        df > 0,
        lambda: covariance(rows.grouping.spread(mean), df),
        lambda: covariance(overall, count.sum() - 1),
    )
    estimates = _estimates(weight, mean, count, within)
    structure, status = estimates.conclude(within, estimates.spread(weight, method), df > 0)
    adjusted = estimates.adjusted(structure.between, df, nonnegative)
    premiums = _shifted(estimates.premiums(structure, adjusted, status), origin)
    shifted = *structure._replace(mean=origin + structure.mean), adjusted.replace(mean=origin + adjusted.mean)
    return MultivariateFit(*nan_if_invalid(status, shifted), premiums, status, method)


@jit_on_device
def _apply(rows: Experience, fit: MultivariateFit) -> VectorPremiums:
    rows, counted = rows.cleaned()
    origin = fit.collective_mean
    estimates = _estimates(*_averages(rows.replace(value=rows.value - origin), counted), fit.within)
    structure = Parameters(
        xp.zeros_like(origin), fit.collective_mse, fit.within, fit.between, fit.untruncated
    )
    adjusted = fit.adjusted.replace(mean=fit.adjusted.mean - origin)
    return _shifted(estimates.premiums(structure, adjusted, fit.status), origin)


def _averages(rows: Experience, counted: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    weight, count = rows.grouping.totals(rows.weight, counted)
    mean = ratio(rows.grouping.total(rows.weight[..., None] * rows.value), weight[:, None], 0)
    return weight, mean, xp.where(rows.grouping.stray, np.nan, count)


def _estimates(weight: jax.Array, mean: jax.Array, count: jax.Array, within: jax.Array) -> OwnEstimates:
    noise = ratio(within, weight[:, None, None], 0)
    reach = xp.where(weight[:, None, None] > 0, identity_like(within), 0)
    return OwnEstimates(mean, reach, noise, noise, weight, xp.isnan(count))


def _shifted(premiums: VectorPremiums, origin: jax.Array) -> VectorPremiums:
    moved = {name: origin + getattr(premiums, name) for name in ("raw", "prior_mean", "mean")}
    return finished(premiums.replace(**moved))
