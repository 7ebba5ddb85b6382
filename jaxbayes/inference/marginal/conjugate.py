"""The marginal likelihood of a conjugate prior, in coordinates that reach zero dispersion.

A point is the centre's offset, or the coefficients of the mean and any of the spread, and then
u = log(1 + dispersion / unit). Near zero u is linear in the dispersion, so no heterogeneity is the ordinary
bound u = 0; further out it is logarithmic. Unless covariates move the spread, all rows share a normal's
variance, a gamma's or inverse gamma's shape, a beta's alpha + beta, or a beta prime's beta.
"""

from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxbayes import likelihoods
from jaxbayes.core import xp
from jaxbayes.core.programs import jit
from jaxbayes.core.records import on_host, static
from jaxbayes.core.rows import Rows
from jaxbayes.core.status import Status, flag
from jaxbayes.distributions import Conjugate, Distribution, Gamma
from jaxbayes.distributions.centred import Hyper, to_mean
from jaxbayes.families.likelihood import Chart, ExponentialLikelihood
from jaxbayes.inference.evidence import fitted_rows, near_host
from jaxbayes.inference.marginal import terms
from jaxbayes.inference.marginal.covariates import Basis
from jaxbayes.inference.marginal.objective import Objective, Parametrisation
from jaxbayes.inference.marginal.terms import Cells, Columns, Derivatives, PseudoData
from jaxbayes.inference.predictor import Line, SpreadLine
from jaxbayes.numerics import newton
from jaxbayes.numerics.elementary import ratio, safe_sqrt
from jaxbayes.numerics.linear import diagonal, matmul, solve_positive
from jaxbayes.numerics.support import REAL

LINEAR_MODELS = (likelihoods.Normal, likelihoods.Poisson, likelihoods.Binomial)
COUNT_MODELS = (likelihoods.Poisson, likelihoods.Binomial, likelihoods.NegativeBinomial)
SCALAR_MODELS = (*LINEAR_MODELS, likelihoods.Variance, likelihoods.Gamma, likelihoods.NegativeBinomial)


class Options(NamedTuple):
    """The choices that shape the objective."""

    restricted: bool
    as_conjugate: bool
    """Report the prior as a `Conjugate`, which rules out those with no finite mean."""
    fixed_centre: bool
    two_stage: bool = False
    """Few rows then meet any number of points, so only the `derivatives` of their cells are compiled."""


class Scales(NamedTuple):
    """What a hyperprior needs to know about the rows."""

    exposure: jax.Array
    """Their total weight."""
    mean_error: jax.Array
    """The mean of 1 / √weight, or 1 if there are no rows."""
    largest_rate: jax.Array
    """The largest (total + 1) / weight."""
    pooled_mean: jax.Array
    """Unlike the chart's origin, it has a gradient."""


class ConjugateParametrisation(Parametrisation):
    """The centre and the dispersion of a conjugate prior. Its methods take points with any axes in front."""

    example: ExponentialLikelihood
    """One row, for the methods of its class."""
    chart: Chart
    scales: Scales
    centres: jax.Array | None
    """A fixed centre for each row. The chart's origin is then their mean."""
    fixed_dispersion: jax.Array | None
    basis: Basis | None
    spread_axes: jax.Array | None
    """From the coordinates of the spread's coefficients to those of the basis."""
    pseudo_data: PseudoData | None
    """For counts with covariates, what each coefficient gets."""
    options: Options = static()

    @property
    def patience(self) -> int:  # type: ignore[override]
        return 0 if self.basis is None else 30

    @property
    def least_sample(self) -> int:  # type: ignore[override]
        return 2**15 if self.basis is None else 2**13

    @property
    def is_normal(self) -> bool:
        """Whether the data are."""
        return isinstance(self.example, likelihoods.Normal)

    @property
    def offset_unit(self) -> jax.Array:
        """How far a unit offset moves the centre, its log or its logit."""
        return xp.sqrt(self.chart.unit) if self.example.support == REAL else xp.ones_like(self.chart.unit)

    @property
    def mean_size(self) -> int:
        """How many coordinates move the centre."""
        return len(self.box.lower) - 1 - (0 if self.spread_axes is None else len(self.spread_axes))

    def spread_coefficients(self, inner: jax.Array) -> jax.Array:
        """Those of the basis for the log of the squared spread, from all coordinates but u."""
        return matmul(inner[..., self.mean_size :], cast(jax.Array, self.spread_axes))

    def named_coefficients(self, inner: jax.Array) -> dict[str, jax.Array]:
        """Those of the covariates, for the mean and perhaps for the spread."""
        basis: Any = self.basis
        named = {"coefficients": basis.to_covariates(self.coefficients(inner))}
        if self.spread_axes is None:
            return named
        slopes = basis.to_covariates(self.spread_coefficients(inner))[..., 1:]
        return named | {"spread_coefficients": slopes[..., basis.spread_columns]}

    def hyper(self, point: jax.Array) -> Hyper:
        """The centre and the dispersion. With covariates, those of an average row."""
        offset = self._balanced(point)[..., :-1] if self.example.event_shape else point[..., 0]
        cells = self._cells(self.example, self.centres, offset, point[..., -1])
        centre = (
            cells.chart.origin if self.options.fixed_centre else self.example.centre_at(cells.chart, offset)
        )
        fixed = self.fixed_dispersion
        return Hyper(centre, self.chart.unit * cells.dispersion if fixed is None else fixed)

    def squared_spread(self, point: jax.Array) -> jax.Array:
        """The dispersion; for a gamma prior, whose dispersion has units, the inverse of its shape."""
        centre, dispersion = self.replace(centres=None).hyper(point)
        spread = ratio(dispersion, centre, 0) if self.example.form is Gamma else dispersion
        return xp.broadcast_to(spread, point.shape[:-1])

    def coefficients(self, offsets: jax.Array) -> jax.Array:
        """Those of the basis, or the one for the centre, on the scale of the link."""
        origin, offsets = self.example.support.to_line(self.chart.origin), offsets[..., : self.mean_size]
        return offsets * self.offset_unit + xp.where(np.arange(offsets.shape[-1]) == 0, origin, 0)

    def line(self, point: jax.Array) -> Line:
        """The prior with covariates."""
        fields = self.coefficients(point[..., :-1]), self.squared_spread(point), type(self.example)
        if self.spread_axes is None:
            return Line(*fields)
        return SpreadLine(*fields, self.spread_coefficients(point[..., :-1]))

    def member(self, hyper: Hyper) -> Distribution:
        """The prior with this centre and dispersion."""
        form = self.example.form
        if not self.options.as_conjugate:
            return form.from_hyper(hyper)
        mean, dispersion = to_mean(hyper, form.extra_weight)
        return Conjugate.unchecked(mean=mean, dispersion=dispersion, family=form)

    def prior(self, point: jax.Array) -> Distribution:
        return self.member(self.hyper(point))

    def parameters(self, point: jax.Array) -> dict[str, Any]:
        if self.basis is not None:
            spread = {"scale" if self.is_normal else "spread": safe_sqrt(self.squared_spread(point))}
            return self.named_coefficients(point[..., :-1]) | spread
        named = self.prior(point).parameters()
        if self.options.as_conjugate:
            return named
        centre, dispersion = self.hyper(point)
        return {
            "centre" if self.example.form.extra_weight else "mean": centre,
            "dispersion": dispersion,
        } | named

    def status_at(self, point: jax.Array) -> jax.Array:
        runaway = (point[-1] >= self.box.upper[-1]) & (self.box.upper[-1] > self.box.lower[-1])
        boundary = self.hyper(point).dispersion == 0
        return self.status | flag(boundary, Status.BOUNDARY) | flag(runaway, Status.UNIDENTIFIED)

    def rows(self, data: Any, weights: jax.Array | None, design: jax.Array | None = None) -> Rows:
        return with_columns(fitted_rows(data, weights)[0], design, self.centres)

    def condense(self, rows: Rows) -> list[Rows]:
        # Devices sum the rows sooner than the host sorts them, and float32 has no digits to spare.
        data, *others = rows.columns
        if not on_host(rows) or rows.dtype != np.float64 or not rows.counts.any() or jax.tree.leaves(others):
            return [rows]
        return [part.replace(columns=Columns(part.columns)) for part in data.condense(rows.counts)] or [rows]

    def log_likelihood(self, rows: Objective, point: jax.Array) -> jax.Array:
        value = rows.sum(_block_value, self._row_free, self._balanced(point))
        if not self.options.restricted:
            return value
        return value - _solved(rows.sum(_block_precision, self._row_free, point), [])[1] / 2

    def block_log_likelihood(self, data: Any, counts: jax.Array, point: jax.Array) -> jax.Array:
        return _block_value(data, counts, self, point)

    def expand(self, rows: Objective, point: jax.Array) -> newton.Expansion:
        if not self.example.separable:
            return super(ConjugateParametrisation, self._row_free).expand(rows, point)
        balanced, compiled = self._balanced(point), None if self.options.two_stage else True
        found, grams = rows.sum(_block_derivatives, self._row_free, balanced, compiled=compiled)
        if self.options.restricted:
            found = _restricted(found, grams, point[-1])
        return (
            found.expansion()
            if balanced is point
            else _through_balance(self._row_free, found.expansion(), point)
        )

    def information(self, rows: Objective, point: jax.Array) -> jax.Array:
        information, is_mean = super().information(rows, point), np.arange(len(point)) < self.mean_size
        # A normal's mean is orthogonal to its variance; this gives the usual least-squares errors.
        return xp.where(is_mean == is_mean[:, None], information, 0) if self.is_normal else information

    def mean_covariance(self, rows: Objective, point: jax.Array) -> jax.Array | None:
        if not self.is_normal:
            return None
        matrix = rows.sum(_block_precision, self._row_free, point)
        return self.chart.unit * _solved(matrix, [xp.eye(len(matrix), dtype=matrix.dtype)])[0][0]

    def log_pseudo_density(self, rows: Objective, point: jax.Array) -> jax.Array | float:
        """The part of `log_likelihood` that comes from the `pseudo_data`."""
        return 0.0 if self.pseudo_data is None else rows.sum(_block_pseudo_terms, self, point)

    def cells(self, columns: Columns, point: jax.Array) -> Cells:
        """A block of rows at each point, with the rows on the last batch axis."""
        data, design, centres = columns
        if design is None:
            offset = point[..., None, :-1] if data.event_shape else point[..., :1]
            return self._cells(data, centres, offset, point[..., -1:])
        u = point[..., -1:]
        if self.spread_axes is not None:
            u = xp.log1p(xp.expm1(u) * xp.exp(matmul(self.spread_coefficients(point[..., :-1]), design.T)))
        cells = self._cells(data, centres, matmul(point[..., : self.mean_size], design.T), u)
        if self.pseudo_data is None:
            return cells
        leverage = (design**2).sum(axis=-1) / self.size  # as the basis is orthonormal
        return cells.replace(pseudo_data=PseudoData(*(leverage * x for x in self.pseudo_data)))

    @property
    def _row_free(self) -> ConjugateParametrisation:
        return self if self.centres is None else self.replace(centres=None)

    def _cells(self, data: ExponentialLikelihood, centres: Any, offset: jax.Array, u: jax.Array) -> Cells:
        form, options = self.example.form, self.options
        origin = self.chart.origin if centres is None else centres
        mean_weight = form.extra_weight * (options.as_conjugate and options.fixed_centre)
        return Cells(
            data, origin, self.chart.unit, offset, u, self.fixed_dispersion, None, form is Gamma, mean_weight
        )

    def _balanced(self, point: jax.Array) -> jax.Array:
        """The point, moved so that probabilities sum to one."""
        if not isinstance(self.example, likelihoods.Multinomial) or self.options.fixed_centre:
            return point
        total = self.example.centre_at(self.chart, point[..., :-1]).sum(axis=-1, keepdims=True)
        return xp.concatenate([point[..., :-1] - xp.log(total), point[..., -1:]], axis=-1)


def with_columns(rows: Rows, design: jax.Array | None, centres: jax.Array | None) -> Rows:
    """Rows of data, with what else is known about each. That has the data's shape."""
    design, centres = near_host((design, centres))
    if design is not None:
        design = design.reshape(len(rows), -1)
    if centres is not None:
        centres = centres.reshape(len(rows), *rows.columns.event_shape)
    return rows.replace(columns=Columns(rows.columns, design, centres))


def _solved(matrix: jax.Array, rights: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """`solve_positive`, with ones on the diagonal for columns that nothing informs."""
    matrix = xp.where(np.eye(len(matrix), dtype=bool) & (matrix == 0), 1, matrix)
    return solve_positive(matrix, xp.stack(rights) if rights else matrix[:, :1])


def _restricted(found: Derivatives, grams: list[jax.Array], u: jax.Array) -> Derivatives:
    """With REML's -½ log det Σ x xᵀ p, from the sums of x xᵀ pᵏ. A precision p has the derivative -p² e^u."""
    solved, log_determinant = _solved(grams[0], [xp.exp(u) * grams[1], xp.exp(2 * u) * grams[2]])
    slope = diagonal(solved[0]).sum() / 2
    bend = slope - diagonal(solved[1]).sum() + (solved[0] * solved[0].T).sum() / 2
    return found._replace(value=found.value - log_determinant / 2, u=found.u + slope, uu=found.uu + bend)


def _block_value(
    columns: Columns, counts: jax.Array, model: ConjugateParametrisation, point: Any
) -> jax.Array:
    event_ndim = len(columns.data.event_shape) * columns.data.separable
    values = terms.weighted(model.cells(columns, point).terms(), counts, event_ndim)
    return values.sum(axis=tuple(range(-1 - event_ndim, 0)))


def _block_derivatives(
    columns: Columns, counts: jax.Array, model: ConjugateParametrisation, point: Any
) -> Any:
    found = terms.derivatives(cells := model.cells(columns, point))
    if model.spread_axes is not None:
        return terms.summed_with_spread(found, cells.u, point, columns, model.spread_axes, counts), []
    # A normal row's precision is minus its second derivative in the offset.
    precisions = [counts * (-found.aa) ** k for k in (1, 2, 3)] if model.options.restricted else []
    return terms.summed(found, precisions, columns, counts)


def _block_pseudo_terms(
    columns: Columns, counts: jax.Array, model: ConjugateParametrisation, point: Any
) -> Any:
    return terms.weighted(model.cells(columns, point).pseudo_terms(), counts).sum()


def _block_precision(
    columns: Any, counts: jax.Array, model: ConjugateParametrisation, point: Any
) -> jax.Array:
    """Σ x xᵀ p for the precisions p of normal rows, in the chart's unit."""
    cells = model.cells(columns._replace(centres=None), point)
    return terms.gram(columns.design, counts * columns.data.precision_terms(cells.chart, cells.dispersion))


@jit
def _through_balance(
    model: ConjugateParametrisation, local: newton.Expansion, point: jax.Array
) -> newton.Expansion:
    """The chain rule, from an expansion at the balanced point."""
    polynomial = local.polynomial(model._balanced(point))
    return newton.expand(lambda x: polynomial(model._balanced(x)), point)
