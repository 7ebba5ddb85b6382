"""The structure parameters of credibility models in a document."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np
from jax import Array
from msgspec import Meta, Struct

from jaxbayes.core import xp
from jaxbayes.credibility import CredibilityFit, Premiums, RegressionFit
from jaxbayes.credibility.grouping import match_nodes
from jaxbayes.credibility.premiums import PlugIn
from jaxbayes.credibility.regression import Coordinates
from jaxbayes.credibility.uncertainty import Adjusted
from jaxbayes.credibility.vector import Parameters
from jaxbayes.inference.marginal.covariates import Basis
from jaxbayes.saving.fields import (
    LARGEST,
    Document,
    Finite,
    Matrix,
    NonNegative,
    array,
    covariances,
    header,
    inside,
    parse,
    plain,
    read_status,
    require,
)

_ROUNDING, _SLACK = 1e-10, 1e-5
type _Df = Annotated[float, Meta(ge=1 - _ROUNDING, le=LARGEST)]


class _Structure(Struct):
    """Numbers and a variance for each level in a hierarchy; a vector and matrices in a regression."""

    collective_mean: Finite | list[Finite]
    collective_mse: NonNegative | Matrix
    between: list[NonNegative | list[Finite]]

    def of_levels(self, count: int) -> tuple[Array, Array, Array]:
        mean = array("collective_mean", self.collective_mean, ())
        return (
            mean,
            array("collective_mse", self.collective_mse, ()),
            array("between", self.between, (count,)),
        )

    def of_lines(self, size: int, within: float) -> tuple[Array, Array, Array]:
        square = size, size
        spread, largest = (
            abs(array(x, getattr(self, x), square)).max() for x in ("between", "collective_mse")
        )
        between = covariances("between", self.between, square, _SLACK, _ROUNDING * spread)
        # Where rows lie exactly on their lines, the collective's error comes from nearly singular matrices.
        error = 1e-3 * spread if within < _ROUNDING * spread else _ROUNDING * largest
        mse = covariances("collective_mse", self.collective_mse, square, _SLACK, error)
        return array("collective_mean", self.collective_mean, (size,)), mse, between


class _Adjusted(_Structure):
    between_df: _Df | list[_Df]
    within_df: _Df
    nonnegative: bool


class _Fit(_Structure, kw_only=True):
    method: str
    status: str
    within: NonNegative
    adjusted: _Adjusted | None = None

    def read_adjusted(
        self, structure: Callable[[_Structure], tuple[Array, Array, Array]], df_shape: tuple[int, ...]
    ) -> Adjusted:
        """A file without `adjusted` takes its variances as known."""
        if (part := self.adjusted) is None:
            known: Any = np.full(df_shape, np.inf), np.float64(np.inf), np.False_
            return Adjusted(*structure(self), *known)
        with inside("adjusted"):
            dfs = array("between_df", part.between_df, df_shape), array("within_df", part.within_df)
            return Adjusted(*structure(part), *dfs, xp.asarray(part.nonnegative))


class _Parent(Struct):
    labels: tuple[str, ...]
    premium: list[Finite]
    mse: list[NonNegative]
    credibility: list[Annotated[float, Meta(ge=0, le=1 + _ROUNDING)]]
    adjusted_premium: list[Finite] = []
    adjusted_mse: list[NonNegative] = []


class _Hierarchy(_Fit, kw_only=True):
    parents: list[_Parent]


class _Regression(_Fit, kw_only=True):
    barycentre: list[Finite]
    value_origin: Finite
    whitening: Matrix


def hierarchy_document(fit: CredibilityFit, labels: list[list[str]]) -> Document:
    """`labels` has each group's parent at each level. With a tariff, a premium is what is added to that."""
    members = {path: group for group, path in enumerate(zip(*labels, strict=True))}
    tariff = 0 if fit.tariff is None else fit.tariff
    levels = [
        (x.mean - tariff, x.mse, x.credibility, x.adjusted.mean - tariff, x.adjusted.mse)
        for x in fit.levels[:-1]
    ]
    names = ("premium", "mse", "credibility", "adjusted_premium", "adjusted_mse")
    return header(fit.method, fit.status) | {
        "collective_mean": plain(fit.collective_mean),
        "collective_mse": plain(fit.collective_mse),
        "within": plain(fit.within),
        "between": plain(fit.variances),
        "adjusted": _adjusted_document(fit.adjusted),
        "parents": [
            {"labels": list(path)}
            | {name: [float(x[i][group]) for x in levels] for i, name in enumerate(names)}
            for path, group in members.items()
        ],
    }


class SavedHierarchy(NamedTuple):
    """A saved hierarchy. Its fit has one group, without data, under each of the lowest parents."""

    fit: CredibilityFit
    codes: list[dict[str, int]]
    """For each level, the number of each label."""
    credibilities: list[np.ndarray]

    @classmethod
    def read(cls, document: object, place: str, depth: int, has_tariff: bool) -> SavedHierarchy:
        """The inverse of `hierarchy_document`."""
        saved = parse(document, _Hierarchy, place)
        with inside(place):
            return cls._of(saved, depth, has_tariff)

    @classmethod
    def _of(cls, saved: _Hierarchy, depth: int, has_tariff: bool) -> SavedHierarchy:
        paths, status = [parent.labels for parent in saved.parents], read_status(saved.status, "status")
        require({*map(len, paths)} == {depth} - {0}, "parents", f"listed with {depth} labels each")
        require(len(set(paths)) == len(paths), "parents", "listed once each")
        labels = list(zip(*paths, strict=True))
        codes = [{label: code for code, label in enumerate(level)} for level in labels]

        def of_parents(name: str) -> np.ndarray:
            rows = [getattr(parent, name) for parent in saved.parents]
            for i, row in enumerate(rows):
                require(len(row) == depth, f"parents[{i}].{name}", "a list with a number for each level")
            return np.array(rows).T

        def frozen(prefix: str) -> list[PlugIn]:
            zero: Any = np.zeros(len(paths))
            pairs = zip(of_parents(f"{prefix}premium"), of_parents(f"{prefix}mse"), strict=True)
            return [PlugIn(zero, zero, zero, mean, mse, zero, xp.asarray(status)) for mean, mse in pairs]

        mean, mse, variances = saved.of_levels(depth + 1)
        levels = zip(frozen(""), frozen("adjusted_" if saved.adjusted else ""), strict=True)
        fit = CredibilityFit.unchecked(
            collective_mean=mean,
            collective_mse=mse,
            variances=variances,
            within=np.float64(saved.within),
            untruncated=None,
            adjusted=saved.read_adjusted(lambda part: part.of_levels(depth + 1), (depth + 1,)),
            levels=tuple(Premiums.of(*pair, None, None, None) for pair in levels),
            tariff=np.zeros(1) if has_tariff else None,
            nest=tuple(
                np.array([known[x] for x in level]) for known, level in zip(codes, labels, strict=True)
            ),
            status=status,
            method=saved.method,
        )
        return cls(fit, codes, list(of_parents("credibility")))

    def apply(self, nest: list[np.ndarray], **rows: Any) -> tuple[Premiums, list[tuple[Any, Any]]]:
        """The groups' premiums, and at each level their parents' credibility and premium."""
        tariff = rows.get("tariff", 0)
        premium, levels = rows.get("tariff", self.fit.collective_mean), []
        matches = match_nodes(self.fit.nest, nest)
        for match, level, shares in zip(matches, self.fit.levels, self.credibilities, strict=True):
            premium = np.where(match < 0, premium, tariff + level.complement[match])
            levels.append((np.where(match < 0, 0, shares[match]), premium))
        return self.fit.apply(**rows, nest=nest), levels


def regression_document(fit: RegressionFit) -> Document:
    """In the orthonormal design, which keeps every digit whatever the covariates' units."""
    basis = fit.coordinates.basis
    whitening = np.eye(len(basis.centre) + 1)
    whitening[1:, 1:] = basis.rotation.T
    return header(fit.method, fit.status) | {
        "barycentre": plain(basis.centre),
        "value_origin": plain(fit.coordinates.level),
        "whitening": plain(whitening),
        "collective_mean": plain(fit.working.mean),
        "collective_mse": plain(fit.working.mse),
        "within": plain(fit.within),
        "between": plain(fit.working.between),
        "adjusted": _adjusted_document(fit.adjusted),
    }


def read_regression(document: object, place: str, covariates: int, intercept: str) -> RegressionFit:
    """The inverse of `regression_document`."""
    saved, size = parse(document, _Regression, place), covariates + 1
    with inside(place):
        mean, mse, between = saved.of_lines(size, saved.within)
        whitening, within = array("whitening", saved.whitening, (size, size)), array("within", saved.within)
        require(np.all(whitening.diagonal() > 0), "whitening", "invertible, with a positive diagonal")
        shaped = np.tril(whitening)
        shaped[:, 0] = np.eye(size)[0]
        is_shaped = np.all(abs(whitening - shaped) <= _SLACK * abs(whitening).max(axis=1, keepdims=True))
        require(is_shaped, "whitening", "lower triangular, with the identity's first column")
        basis = Basis(array("barycentre", saved.barycentre, (covariates,)), xp.asarray(shaped[1:, 1:].T), ())
        return RegressionFit.unchecked(
            **dict.fromkeys(("collective_mean", "collective_mse", "between", "untruncated", "premiums")),
            within=within,
            status=read_status(saved.status, "status"),
            method=saved.method,
            coordinates=Coordinates(basis, array("value_origin", saved.value_origin), intercept),
            working=Parameters(mean, mse, within, between, between),
            adjusted=saved.read_adjusted(lambda part: part.of_lines(size, saved.within), ()),
        )


def _adjusted_document(adjusted: Adjusted) -> Document:
    return {
        "collective_mean": plain(adjusted.mean),
        "collective_mse": plain(adjusted.mse),
        "between": plain(adjusted.between),
        "between_df": plain(adjusted.between_df),
        "within_df": plain(adjusted.within_df),
        "nonnegative": bool(adjusted.nonnegative),
    }
