"""The structure parameters of credibility models in a document."""

from typing import Any, NamedTuple

import numpy as np

from jaxbayes.core import xp
from jaxbayes.credibility import CredibilityFit, Premiums, RegressionFit
from jaxbayes.credibility.grouping import match_nodes
from jaxbayes.credibility.regression import Coordinates
from jaxbayes.credibility.vector import Parameters
from jaxbayes.inference.marginal.covariates import Basis
from jaxbayes.saving.fields import Fields, header, plain

_ROUNDING, _SLACK = 1e-10, 1e-5


def hierarchy_document(fit: CredibilityFit, labels: list[list[str]]) -> dict[str, Any]:
    """`labels` has each group's parent at each level. With a tariff, a premium is what is added to that."""
    members = {path: group for group, path in enumerate(zip(*labels, strict=True))}
    tariff = 0 if fit.tariff is None else fit.tariff
    levels = [(level.mean - tariff, level.mse, level.credibility) for level in fit.levels[:-1]]
    names = ("premium", "mse", "credibility")
    return header(fit) | {
        "collective_mean": plain(fit.collective_mean),
        "collective_mse": plain(fit.collective_mse),
        "within": plain(fit.within),
        "between": plain(fit.variances),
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
        premiums, errors, shares = (
            np.array([parent.field(name).numbers((depth,), *ends) for parent in parents]).T
            for name, *ends in (("premium", -np.inf), ("mse", 0), ("credibility", 0, 1 + _ROUNDING))
        )
        zero = np.zeros(len(parents))
        levels = [
            (zero, zero, zero, mean, mse, zero, status) for mean, mse in zip(premiums, errors, strict=True)
        ]
        fit = CredibilityFit.unchecked(
            collective_mean=document.field("collective_mean").numbers(()),
            collective_mse=document.field("collective_mse").numbers((), 0),
            within=document.field("within").numbers((), 0),
            variances=document.field("between").numbers((depth + 1,), 0),
            untruncated=None,
            levels=tuple(Premiums(*level) for level in levels),  # type: ignore[arg-type]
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
    }


def read_regression(document: Fields, covariates: int, intercept: str) -> RegressionFit:
    """The inverse of `regression_document`."""
    square, within = (covariates + 1,) * 2, document.field("within").numbers((), 0)
    spread, largest = (abs(document.field(x).numbers(square)).max() for x in ("between", "collective_mse"))
    between = document.field("between").covariances(square, _SLACK, _ROUNDING * spread)
    # Where rows lie exactly on their lines, the collective's error comes from nearly singular matrices.
    error = 1e-3 * spread if within < _ROUNDING * spread else _ROUNDING * largest
    mse = document.field("collective_mse").covariances(square, _SLACK, error)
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
        working=Parameters(
            document.field("collective_mean").numbers(square[:1]), mse, within, between, between
        ),
    )
