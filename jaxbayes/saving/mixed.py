"""A mixed model's predictor in a document. Its arrays are flat lists, in row-major order."""

import math
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from jaxbayes.inference.mixed import formula
from jaxbayes.inference.mixed.design import Basis, Factor, Layout
from jaxbayes.inference.mixed.matrices import INTERCEPT
from jaxbayes.inference.mixed.paths import Paths
from jaxbayes.inference.mixed.predictor import LevelEffects, MixedPredictor, Ties
from jaxbayes.inference.mixed.responses import BUILT_IN
from jaxbayes.saving.fields import (
    Document,
    Finite,
    Positive,
    covariances,
    header,
    inside,
    parse,
    read_status,
    require,
)

type _Index = Annotated[int, Meta(ge=0, le=2**31 - 1)]
type _Variance = Annotated[float, Meta(ge=0, le=1e300)]
type _Correlation = Annotated[float, Meta(ge=-1, le=1)]


def mixed_document(fit: MixedPredictor) -> Document:
    """In working coordinates, which keep every digit whatever the covariates' units."""

    def flat(**arrays: np.ndarray) -> Document:
        return {name: np.ravel(x).tolist() for name, x in arrays.items()}

    def basis(found: Basis) -> Document:
        return {"terms": list(found.names)} | flat(transform=found.transform)

    layout, drift = fit.layout, None
    if fit.response and not fit.response.name:
        raise ValueError("a fit to your own ExponentialFamily cannot be saved, as its code is not data")
    if layout.drift and fit.drift:
        fields = fit.drift._asdict().items()
        drift = {name: np.ravel(x).tolist() if np.ndim(x) else x for name, x in fields}
        drift["labels"] = list(map(list, layout.drift.levels))
    return header(fit.method, fit.status) | {
        "response": fit.response and fit.response.name,
        "parameters": fit.parameters,
        "balance": fit.balance,
        "drift": drift,
        "formula": layout.formula.text,
        "categories": {name: list(levels) for name, levels in layout.categories.items()},
        "fixed": basis(layout.fixed) | flat(mean=fit.mean, covariance=fit.covariance),
        "dropped": flat(**layout.dropped),
        "residual_variance": fit.residual_variance,
        "factors": [
            {"name": x.name, "levels": list(map(list, x.levels)), "sizes": list(x.sizes)}
            | basis(x.basis)
            | flat(**effects._asdict())
            for x, effects in zip(layout.factors, fit.effects, strict=True)
        ],
        "ties": [{"factors": list(pair)} | flat(**ties._asdict()) for pair, ties in fit.ties.items()],
    }


def _shaped(field: str, numbers: list[Any], *shape: int) -> Any:
    require(len(numbers) == math.prod(shape), field, f"{math.prod(shape)} numbers")
    return np.reshape(numbers, shape)


def _count(field: str, levels: tuple[list[str], ...], columns: int) -> int:
    is_table, count = (
        len(levels) == columns and len(set(map(len, levels))) == 1,
        len(set(zip(*levels, strict=False))),
    )
    require(is_table and 0 < count == len(levels[0]), field, "distinct, and a list for each column")
    return count


class _Basis(Struct):
    terms: tuple[str, ...]
    transform: list[Finite]

    def basis(self) -> Basis:
        return Basis(self.terms, _shaped("transform", self.transform, *[len(self.terms)] * 2))

    def matrix(self, field: str, numbers: list[float]) -> Any:
        matrix = _shaped(field, numbers, *[len(self.terms)] * 2)
        return (
            covariances(field, matrix, matrix.shape, error=1e-12 * abs(matrix).max())
            if self.terms
            else matrix
        )


class _Fixed(_Basis):
    mean: list[Finite]
    covariance: list[Finite]


class _Factor(_Basis):
    name: str
    levels: tuple[list[str], ...]
    sizes: tuple[_Index, ...]
    means: list[Finite]
    covariances: list[Finite]
    loadings: list[Finite]
    prior: list[Finite]
    third_cumulants: list[Finite] = []

    def read(self, parsed: formula.Formula, coefficients: int) -> tuple[Factor, LevelEffects]:
        columns = next((block.factor for block in parsed.blocks if block.name == self.name), ())
        blocks = tuple(block for block in parsed.blocks if {*block.factor} == {*columns})
        require(blocks, "name", "a factor of the formula")
        require(
            len(self.sizes) == len(blocks) and sum(self.sizes) == len(self.terms), "sizes", "the formula's"
        )
        shape = _count("levels", self.levels, len(columns)), len(self.terms)
        effects = LevelEffects(
            _shaped("means", self.means, *shape),
            _shaped("covariances", self.covariances, *shape, shape[1]),
            _shaped("loadings", self.loadings, *shape, coefficients),
            self.matrix("prior", self.prior),
            _shaped("third_cumulants", self.third_cumulants, shape[0] * bool(self.third_cumulants)),
        )
        require(
            np.all(effects.covariances.diagonal(0, 1, 2) >= 0), "covariances", "free of negative variances"
        )
        return Factor(self.name, blocks, self.levels, self.basis(), self.sizes), effects


class _Ties(Struct):
    factors: tuple[_Index, _Index]
    first: list[_Index]
    second: list[_Index]
    covariances: list[Finite]

    def read(self, factors: list[Factor]) -> Ties:
        require(
            self.factors[0] < self.factors[1] < len(factors), "factors", "two rising places among the factors"
        )
        (levels, terms), (other_levels, other_terms) = (factors[k].shape for k in self.factors)
        first, second = np.array(self.first), _shaped("second", self.second, len(self.first))
        is_known = self.first and first.max() < levels and second.max() < other_levels
        require(is_known and np.all(np.diff(first * other_levels + second) > 0), "first", "levels, in order")
        return Ties(first, second, _shaped("covariances", self.covariances, len(first), terms, other_terms))


class _Drift(Struct):
    labels: tuple[list[str], ...]
    groups: list[_Index]
    periods: list[Finite]
    means: list[Finite]
    variances: list[_Variance]
    ties: list[_Correlation]
    loadings: list[Finite]
    levels: list[_Index]
    variance: _Variance
    correlation: _Correlation
    step: Positive

    def read(self, block: formula.Block, factors: list[Factor], coefficients: int) -> tuple[Factor, Paths]:
        count, cells = _count("labels", self.labels, len(block.factor)), len(self.groups)
        names = "groups", "periods", "means", "variances", "ties"
        groups, periods, means, variances, ties = (_shaped(x, getattr(self, x), cells) for x in names)
        is_rising = np.all((np.diff(groups) > 0) | ((np.diff(groups) == 0) & (np.diff(periods) > 0)))
        require(cells and is_rising and groups[-1] < count, "groups", "in order, and so their periods")
        levels = _shaped("levels", self.levels, count, len(factors)).astype(int)
        require(np.all(levels < [x.shape[0] for x in factors]), "levels", "those of the factors")
        loadings = _shaped("loadings", self.loadings, cells, coefficients + sum(x.shape[1] for x in factors))
        scalars = self.variance, self.correlation, self.step
        factor = Factor(block.name, (block,), self.labels, Basis((INTERCEPT,), np.eye(1)), (1,))
        return factor, Paths(groups, periods, means, variances, ties, loadings, levels, *scalars)


class _Mixed(Struct):
    method: str
    status: str
    formula: str
    categories: dict[str, list[str]]
    fixed: _Fixed
    residual_variance: Positive | None
    factors: list[_Factor]
    ties: list[_Ties]
    dropped: dict[str, list[Finite]] = {}
    response: str | None = None
    parameters: dict[str, Finite] = {}
    balance: Finite = 0.0
    drift: _Drift | None = None


def read_mixed(document: Document, place: str) -> MixedPredictor:
    """The inverse of `mixed_document`."""
    saved = parse(document, _Mixed, place)
    parsed, fixed = formula.parse(saved.formula), saved.fixed
    with inside(f"{place}.fixed"):
        basis, mean = fixed.basis(), _shaped("mean", fixed.mean, len(fixed.terms))
        covariance = fixed.matrix("covariance", fixed.covariance)
    factors, effects, ties = [], [], {}
    for k, factor in enumerate(saved.factors):
        with inside(f"{place}.factors[{k}]"):
            found = factor.read(parsed, len(mean))
        factors.append(found[0])
        effects.append(found[1])
    blocks = [block for factor in factors for block in factor.blocks]
    require(sorted(blocks) == sorted(parsed.blocks), f"{place}.factors", "those of the formula")
    for k, pairs in enumerate(saved.ties):
        with inside(f"{place}.ties[{k}]"):
            ties[pairs.factors] = pairs.read(factors)
    dropped = {name: _shaped(f"{place}.dropped", x, len(mean)) for name, x in saved.dropped.items()}
    require(bool(saved.drift) == bool(parsed.drift), f"{place}.drift", "given just if the formula has one")
    with inside(f"{place}.drift"):
        drift, paths = (
            saved.drift.read(parsed.drift.block, factors, len(mean))
            if saved.drift and parsed.drift
            else (None, None)
        )
    require(
        saved.response in (None, *BUILT_IN), f"{place}.response", f"one of {', '.join(map(str, BUILT_IN))}"
    )
    return MixedPredictor(
        Layout(parsed, saved.categories, basis, tuple(factors), dropped, drift),
        saved.method,
        int(read_status(saved.status, f"{place}.status")),
        mean,
        covariance,
        saved.residual_variance,
        effects,
        ties,
        paths,
        BUILT_IN.get(saved.response or ""),
        saved.parameters,
        saved.balance,
    )
