"""The structure parameters of credibility models in a document."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.core import xp
from jaxbayes.credibility import CredibilityFit, Premiums, RegressionFit
from jaxbayes.credibility.grouping import match_nodes
from jaxbayes.credibility.premiums import PlugIn
from jaxbayes.credibility.regression import Coordinates
from jaxbayes.credibility.uncertainty import Adjusted
from jaxbayes.credibility.vector import Parameters
from jaxbayes.inference.marginal.covariates import Basis
from jaxbayes.saving.fields import Fields, header, plain

_ROUNDING, _SLACK = 1e-10, 1e-5
_LEAST_DF = 1 - _ROUNDING


def hierarchy_document(fit: CredibilityFit, labels: list[list[str]]) -> dict[str, Any]:
    """`labels` has each group's parent at each level. With a tariff, a premium is what is added to that."""
    members = {path: group for group, path in enumerate(zip(*labels, strict=True))}
    tariff = 0 if fit.tariff is None else fit.tariff
    levels = [
        (x.mean - tariff, x.mse, x.credibility, x.adjusted.mean - tariff, x.adjusted.mse)
        for x in fit.levels[:-1]
    ]
    names = ("premium", "mse", "credibility", "adjusted_premium", "adjusted_mse")
    return header(fit) | {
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
    def read(cls, document: Fields, depth: int, has_tariff: bool) -> SavedHierarchy:
        """The inverse of `hierarchy_document`."""
        parents, status = document.field("parents").entries(), document.field("status").status()
        paths = [[x.of_type(str) for x in parent.field("labels").entries()] for parent in parents]
        if {len(path) for path in paths} != ({depth} if depth else set()):
            raise document.field("parents").complain(f"listed with {depth} labels each")
        if len(set(map(tuple, paths))) < len(paths):
            raise document.field("parents").complain("listed once each")
        labels = list(zip(*paths, strict=True))
        codes = [{label: code for code, label in enumerate(level)} for level in labels]

        def of_parents(name: str, *ends: float) -> np.ndarray:
            return np.array([parent.field(name).numbers((depth,), *ends) for parent in parents]).T

        def frozen(prefix: str) -> list[PlugIn]:
            zero: Any = np.zeros(len(parents))
            pairs = zip(of_parents(f"{prefix}premium"), of_parents(f"{prefix}mse", 0), strict=True)
            return [PlugIn(zero, zero, zero, mean, mse, zero, status) for mean, mse in pairs]

        def structure(part: Fields) -> tuple[Any, Any, Any]:
            mean, mse = part.field("collective_mean").numbers(()), part.field("collective_mse").numbers((), 0)
            return mean, mse, part.field("between").numbers((depth + 1,), 0)

        shares = of_parents("credibility", 0, 1 + _ROUNDING)
        levels = zip(frozen(""), frozen("adjusted_" if document.if_present("adjusted") else ""), strict=True)
        fit = CredibilityFit.unchecked(
            **dict(zip(("collective_mean", "collective_mse", "variances"), structure(document), strict=True)),
            within=document.field("within").numbers((), 0),
            untruncated=None,
            adjusted=_read_adjusted(document, structure, (depth + 1,)),
            levels=tuple(Premiums.of(*pair, None, None, None) for pair in levels),
            tariff=np.zeros(1) if has_tariff else None,
            nest=tuple(
                np.array([known[x] for x in level]) for known, level in zip(codes, labels, strict=True)
            ),
            status=status,
            method=document.field("method").of_type(str),
        )
        return cls(fit, codes, list(shares))

    def apply(self, nest: list[np.ndarray], **rows: Any) -> tuple[Premiums, list[tuple[Any, Any]]]:
        """The groups' premiums, and at each level their parents' credibility and premium."""
        tariff = rows.get("tariff", 0)
        premium, levels = rows.get("tariff", self.fit.collective_mean), []
        matches = match_nodes(self.fit.nest, nest)
        for match, level, shares in zip(matches, self.fit.levels, self.credibilities, strict=True):
            premium = np.where(match < 0, premium, tariff + level.complement[match])
            levels.append((np.where(match < 0, 0, shares[match]), premium))
        return self.fit.apply(**rows, nest=nest), levels


def regression_document(fit: RegressionFit) -> dict[str, Any]:
    """In the orthonormal design, which keeps every digit whatever the covariates' units."""
    basis = fit.coordinates.basis
    whitening = np.eye(len(basis.centre) + 1)
    whitening[1:, 1:] = basis.rotation.T
    return header(fit) | {
        "barycentre": plain(basis.centre),
        "value_origin": plain(fit.coordinates.level),
        "whitening": plain(whitening),
        "collective_mean": plain(fit.working.mean),
        "collective_mse": plain(fit.working.mse),
        "within": plain(fit.within),
        "between": plain(fit.working.between),
        "adjusted": _adjusted_document(fit.adjusted),
    }


def read_regression(document: Fields, covariates: int, intercept: str) -> RegressionFit:
    """The inverse of `regression_document`."""
    square, within = (covariates + 1,) * 2, document.field("within").numbers((), 0)

    def structure(part: Fields) -> tuple[Any, Any, Any]:
        spread, largest = (abs(part.field(x).numbers(square)).max() for x in ("between", "collective_mse"))
        between = part.field("between").covariances(square, _SLACK, _ROUNDING * spread)
        # Where rows lie exactly on their lines, the collective's error comes from nearly singular matrices.
        error = 1e-3 * spread if within < _ROUNDING * spread else _ROUNDING * largest
        mse = part.field("collective_mse").covariances(square, _SLACK, error)
        return part.field("collective_mean").numbers(square[:1]), mse, between

    mean, mse, between = structure(document)
    whitening = document.field("whitening").numbers(square)
    if np.any(whitening.diagonal() <= 0):
        raise document.field("whitening").complain("invertible, with a positive diagonal")
    shaped = np.tril(whitening)
    shaped[:, 0] = np.eye(len(shaped))[0]
    if np.any(abs(whitening - shaped) > _SLACK * abs(whitening).max(axis=1, keepdims=True)):
        raise document.field("whitening").complain("lower triangular, with the identity's first column")
    basis = Basis(document.field("barycentre").numbers((covariates,)), xp.asarray(shaped[1:, 1:].T), ())
    return RegressionFit.unchecked(
        **dict.fromkeys(("collective_mean", "collective_mse", "between", "untruncated", "premiums")),
        within=within,
        status=document.field("status").status(),
        method=document.field("method").of_type(str),
        coordinates=Coordinates(basis, document.field("value_origin").numbers(()), intercept),
        working=Parameters(mean, mse, within, between, between),
        adjusted=_read_adjusted(document, structure, ()),
    )


def _adjusted_document(adjusted: Adjusted) -> dict[str, Any]:
    return {
        "collective_mean": plain(adjusted.mean),
        "collective_mse": plain(adjusted.mse),
        "between": plain(adjusted.between),
        "between_df": plain(adjusted.between_df),
        "within_df": plain(adjusted.within_df),
        "nonnegative": bool(adjusted.nonnegative),
    }


def _read_adjusted(
    document: Fields, structure: Callable[[Fields], tuple[Any, Any, Any]], df_shape: tuple[int, ...]
) -> Adjusted:
    """A file without that field takes its variances as known."""
    if (part := document.if_present("adjusted")) is None:
        known: Any = np.full(df_shape, np.inf), np.float64(np.inf), np.False_
        return Adjusted(*structure(document), *known)
    dfs = (
        part.field("between_df").numbers(df_shape, _LEAST_DF),
        part.field("within_df").numbers((), _LEAST_DF),
    )
    return Adjusted(*structure(part), *dfs, xp.asarray(part.field("nonnegative").of_type(bool)))
