"""Each row's part of a conjugate prior's log likelihood, and its derivatives summed over a block."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbayes.core import xp
from jaxbayes.core.blocks import add_up
from jaxbayes.core.kernels import kernel
from jaxbayes.core.layout import per_event
from jaxbayes.core.records import Node, static
from jaxbayes.families.likelihood import Chart, ExponentialLikelihood
from jaxbayes.numerics.elementary import softplus
from jaxbayes.numerics.linear import matmul
from jaxbayes.numerics.newton import Expansion


class Columns(NamedTuple):
    """What a conjugate fit knows about each row."""

    data: ExponentialLikelihood
    design: jax.Array | None = None
    centres: jax.Array | None = None
    """If the prior's centre is fixed, and differs from row to row."""


class PseudoData(NamedTuple):
    """A prior on the log or logit η of a mean: `events` times Jeffreys' log density, less `exposure` e^η."""

    events: jax.Array
    exposure: jax.Array

    def log_density(self, data: ExponentialLikelihood, predictor: jax.Array) -> jax.Array:
        """Up to a constant."""
        predictor = xp.where(self.events > 0, predictor, 0)
        rate = xp.exp(xp.where(self.exposure > 0, predictor, 0))
        return self.events * log_information(data, predictor) / 2 - self.exposure * rate


def log_information(data: ExponentialLikelihood, predictor: jax.Array) -> jax.Array:
    """The log of what one count says about the log or logit of its mean m, with the digits of both tails.

    That is V(m) for a canonical link, and m / (1 + m) for the log of a negative binomial's mean.
    """
    if data.form.extra_weight:
        return -softplus(-predictor)
    return predictor + 2 * data.family.variance_coefficients[2] * softplus(predictor)


class Cells(Node):
    """Rows at points of a parametrisation. All fields broadcast together."""

    data: ExponentialLikelihood
    origin: jax.Array
    unit: jax.Array
    offset: jax.Array
    u: jax.Array
    fixed_dispersion: jax.Array | None
    pseudo_data: PseudoData | None
    """Each row's share."""
    keeps_shape: bool = static()
    """Whether the dispersion grows with the mean, as that of a gamma of given shape does."""
    mean_weight: int = static()
    """The prior's `extra_weight` if the origin is a fixed mean, and not a centre. Otherwise 0."""

    def event_ndim_of(self, name: str) -> int:
        return len(self.data.event_shape) if name in ("origin", "offset") else 0

    @property
    def dispersion(self) -> jax.Array:
        """In the chart's unit."""
        if self.fixed_dispersion is not None:
            return self.fixed_dispersion / self.unit
        return xp.expm1(self.u) * xp.exp(self.offset) if self.keeps_shape else xp.expm1(self.u)

    @property
    def chart(self) -> Chart:
        """The chart that the offset refers to."""
        if not self.mean_weight:
            return Chart(self.origin, self.unit)
        return Chart(self.origin * (1 - self.mean_weight * self.unit * self.dispersion), self.unit)

    def terms(self) -> jax.Array:
        """Terms that add up to the log marginal likelihood, less a constant, and the `pseudo_terms`."""
        return self.data.fit_terms(self.chart, self.offset, self.dispersion) + self.pseudo_terms()

    def pseudo_terms(self) -> jax.Array | float:
        """The log density of the coefficients' prior."""
        if self.pseudo_data is None:
            return 0.0
        return self.pseudo_data.log_density(self.data, self.data.support.to_line(self.origin) + self.offset)


class Derivatives(NamedTuple):
    """A function of an offset a and a spread u, with its derivatives. The offset may be a vector."""

    value: jax.Array
    a: jax.Array
    u: jax.Array
    aa: jax.Array
    au: jax.Array
    uu: jax.Array

    def expansion(self) -> Expansion:
        """Of sums over the rows. Without a design, `aa` holds only the diagonal."""
        aa = (
            self.aa
            if self.aa.ndim > self.a.ndim
            else self.aa[..., None] * xp.eye(self.a.shape[-1], dtype=self.aa.dtype)
        )
        last = xp.concatenate([self.au, self.uu[..., None]], axis=-1)
        hessian = xp.concatenate(
            [xp.concatenate([aa, self.au[..., None]], axis=-1), last[..., None, :]], axis=-2
        )
        return Expansion(self.value, xp.concatenate([self.a, self.u[..., None]], axis=-1), hessian)


@kernel
def derivatives(cells: Cells) -> Derivatives:
    """Those of each term.

    Each component of an offset meets only its own terms, so one direction differentiates them all, and
    the cost does not grow with the square of the number of categories or of coefficients.
    """

    def terms(a: jax.Array, u: jax.Array) -> jax.Array:
        return cells.replace(offset=a, u=u).terms()

    def in_a(f: Callable[..., Any]) -> Any:
        return lambda a, u: jax.jvp(lambda x: f(x, u), (a,), (jnp.ones(a.shape, a.dtype),))

    def in_u(f: Callable[..., Any]) -> Any:
        return lambda a, u: jax.jvp(lambda x: f(a, x), (u,), (jnp.ones(u.shape, u.dtype),))

    here = cells.offset, cells.u
    (f, fa), (fu, fau) = in_u(in_a(terms))(*here)
    return Derivatives(f, fa, fu, in_a(in_a(terms))(*here)[1][1], fau, in_u(in_u(terms))(*here)[1][1])


def weighted(values: jax.Array | float, counts: jax.Array, event_ndim: int = 0) -> jax.Array:
    """Each row's values times its count. A row that does not count may have any values."""
    counts = per_event(counts, event_ndim)
    return counts * xp.where(counts != 0, values, 0)


def summed(
    found: Derivatives, precisions: list[jax.Array], columns: Columns, counts: jax.Array
) -> tuple[Derivatives, list[jax.Array]]:
    """The derivatives of the rows' total, in the coefficients if there are any, and each `gram` matrix."""
    design, event_ndim, short = columns.design, len(columns.data.event_shape), columns.data.short_terms
    found = Derivatives(*(weighted(x, counts, event_ndim) for x in found))
    if design is not None:
        value, u, uu = add_up([found.value, found.u, found.uu], short=short)
        a, au = (matmul(x, design) for x in (found.a, found.au))
        return Derivatives(value, a, u, gram(design, found.aa), au, uu), [gram(design, x) for x in precisions]
    # Each component of the offset gets an axis, in front of the rows.
    value, a, u, aa, au, uu, *grams = add_up(
        [x.mT if event_ndim else x[..., None, :] for x in (*found, *precisions)], short=short
    )
    value, u, uu = (x.sum(axis=-1) for x in (value, u, uu))
    return Derivatives(value, a, u, aa, au, uu), [x[..., None] for x in grams]


def summed_with_spread(
    found: Derivatives,
    own_u: jax.Array,
    point: jax.Array,
    columns: Columns,
    axes: jax.Array,
    counts: jax.Array,
) -> Derivatives:
    """`summed`, where a row has its own u = log(1 + (eᵘ - 1) eˢ), and s is linear in further coefficients."""
    design: Any = columns.design
    found, own = Derivatives(*(weighted(x, counts) for x in found)), matmul(design, axes.T)
    # The slopes of a row's u in s and in u.
    in_s, in_u = (
        -xp.expm1(-own_u),
        xp.exp(matmul(point[..., -1 - len(axes) : -1], own.T) + point[..., -1:] - own_u),
    )
    bend = found.uu * in_s + found.u * (1 - in_s)

    def joined(mean: jax.Array, spread: jax.Array) -> jax.Array:
        return xp.concatenate([matmul(mean, design), matmul(spread, own)], axis=-1)

    mixed = matmul(design.T * (found.au * in_s)[..., None, :], own)
    aa = xp.block([[gram(design, found.aa), mixed], [mixed.mT, gram(own, bend * in_s)]])
    value, slope, uu = found.value, found.u * in_u, in_u * (found.uu * in_u + found.u * (1 - in_u))
    return Derivatives(
        value.sum(axis=-1),
        joined(found.a, found.u * in_s),
        slope.sum(axis=-1),
        aa,
        joined(found.au * in_u, bend * in_u),
        uu.sum(axis=-1),
    )


def gram(design: jax.Array | None, weights: jax.Array) -> jax.Array:
    """Xᵀ W X, for weights with the rows on their last axis. No design stands for a column of ones."""
    if design is None:
        return weights.sum(axis=-1)[..., None, None]
    return matmul(design.T * weights[..., None, :], design)
