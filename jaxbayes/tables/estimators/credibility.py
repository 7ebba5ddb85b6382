"""The credibility model: Bühlmann-Straub, with a hierarchy or a regression if the settings name one."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from jaxbayes import credibility
from jaxbayes.core.layout import per_event
from jaxbayes.core.rules import amount, enforce, finite, measurement
from jaxbayes.core.status import Status
from jaxbayes.credibility import CredibilityFit, Premiums, RegressionFit
from jaxbayes.credibility.premiums import VectorPremiums
from jaxbayes.saving import credibility as saved
from jaxbayes.tables.estimators import decisions
from jaxbayes.tables.estimators.credibility_description import (
    describe_hierarchy,
    describe_regression,
    uncertainty,
)
from jaxbayes.tables.estimators.result import (
    Analysis,
    Scored,
    Scorer,
    require_information,
    summaries,
    tabulate,
)
from jaxbayes.tables.input.columns import ROW, Columns, numbered
from jaxbayes.tables.input.labels import each_with, index_labels, index_rows
from jaxbayes.tables.input.spelling import as_saved
from jaxbayes.tables.models.pooling import in_users_terms
from jaxbayes.tables.models.predictive import FLOOR, NOISE, critical_value
from jaxbayes.tables.options.schema import Settings, means_none
from jaxbayes.tables.wording import finite_number, suggestion

__all__ = ["analyse", "scorer", "uncertainty"]


class _Portfolio(NamedTuple):
    """The rows, and which group each belongs to. Groups are in order of first appearance."""

    columns: Columns
    labels: pl.DataFrame
    first_rows: np.ndarray
    group: np.ndarray
    missing_rows: int

    @property
    def size(self) -> int:
        return self.labels.height

    def arguments(self) -> dict[str, Any]:
        """What every estimator takes."""
        frame = self.columns.frame
        weight = frame["weight"].to_numpy() if "weight" in frame.columns else 1.0
        return {
            "value": frame["value"].to_numpy(),
            "weight": weight,
            "group": self.group,
            "groups": self.size,
        }

    def with_tariff(self) -> dict[str, Any]:
        if "tariff" not in self.columns.frame.columns:
            return self.arguments()
        self.columns.require_constant("tariff")
        tariff = self.columns.frame["tariff"].to_numpy()[self.first_rows]
        return self.arguments() | {"tariff": tariff}

    def with_covariates(self, settings: Settings) -> dict[str, Any]:
        design = self.columns.frame.select(numbered("covariate", settings.covariates)).to_numpy()
        return self.arguments() | {"covariates": design}

    def parents(self, settings: Settings) -> list[pl.Series]:
        return [self.labels[role] for role in numbered("nest", settings.nest)]


def analyse(columns: Columns, settings: Settings) -> Analysis:
    """Each group's premium, or each coefficient of its line."""
    portfolio = _portfolio(columns, settings)
    if settings.covariates:
        lines = credibility.hachemeister(
            **portfolio.with_covariates(settings),
            method=settings.method,
            intercept=settings.intercept or "origin",
        )
        require_information(lines.status)
        if np.all(lines.posterior().status & (Status.NO_DATA | Status.LEFT_OUT)):
            raise ValueError(
                "no group's rows determine a line: "
                "each covariate must vary within groups, and not in step with the others"
            )
        scored = _tabulate_lines(portfolio, lines, lines.posterior(), settings)
        count = len(settings.covariates) + 1  # a prediction comes after the coefficients
        shape = (portfolio.size, count + bool(settings.at))
        totals = decisions.totals(lambda x: lines.total(x[:, :count]), scored.table, shape, columns, settings)
        return Analysis(
            scored._replace(totals=totals),
            lines,
            lambda: describe_regression(lines, columns, portfolio.size, settings),
            lambda: saved.regression_document(lines),
        )
    nest = [index_labels(labels)[1] for labels in portfolio.parents(settings)]
    fit = credibility.hierarchical(**portfolio.with_tariff(), nest=nest, method=settings.method)
    require_information(fit.status)
    levels = [(level.credibility, level.mean) for level in fit.levels[:-1]]
    scored = _tabulate_premiums(portfolio, fit, fit.posterior(), levels, settings)
    totals = decisions.totals(fit.total, scored.table, (portfolio.size,), columns, settings)
    return Analysis(
        scored._replace(totals=totals),
        fit,
        lambda: describe_hierarchy(fit, columns, portfolio.size, settings),
        lambda: saved.hierarchy_document(
            fit, [x.cast(pl.String).to_list() for x in portfolio.parents(settings)]
        ),
    )


def scorer(document: dict[str, Any], place: str, settings: Settings) -> Scorer:
    """Premiums under saved structure parameters."""
    if settings.covariates:
        fit = saved.read_regression(document, place, len(settings.covariates), settings.intercept or "origin")

        def score_lines(columns: Columns) -> Scored:
            portfolio = _portfolio(columns, settings)
            return _tabulate_lines(portfolio, fit, fit.apply(**portfolio.with_covariates(settings)), settings)

        return score_lines
    has_tariff = not means_none(settings.columns.get("tariff"))
    hierarchy = saved.SavedHierarchy.read(document, place, len(settings.nest), has_tariff)

    def score(columns: Columns) -> Scored:
        portfolio = _portfolio(columns, settings)
        nest, notes = [], []
        for name, labels, codes in zip(
            settings.nest, portfolio.parents(settings), hierarchy.codes, strict=True
        ):
            parents = as_saved(labels, codes).replace_strict(codes, default=-1, return_dtype=pl.Int32)
            nest.append(parents.to_numpy())
            if (unseen := labels.filter(parents < 0).cast(pl.String).first()) is not None:
                hint = suggestion(str(unseen), codes)
                notes.append(
                    f"A {name} that the fit never saw, such as {unseen!r}{hint}, gets the premium above it."
                )
        scored = _tabulate_premiums(
            portfolio, hierarchy.fit, *hierarchy.apply(nest, **portfolio.with_tariff()), settings
        )
        return scored._replace(notes=notes)

    return score


def _portfolio(columns: Columns, settings: Settings) -> _Portfolio:
    columns.require_usable()
    frame = columns.frame
    covariates = numbered("covariate", settings.covariates)
    if covariates and (settings.nest or "tariff" in frame.columns):
        raise ValueError(
            f"a credibility regression takes no {'--nest' if settings.nest else 'tariff column'}"
        )
    rules = {"value": measurement, "weight": amount, "tariff": finite} | dict.fromkeys(
        covariates, measurement
    )
    present = [role for role in rules if role in frame.columns]
    with in_users_terms(columns):
        enforce(*(rules[role](role, frame[role].to_numpy()) for role in present))
    keys = frame.select(*numbered("nest", settings.nest), "group")
    first_rows, group = index_rows(keys.get_columns())
    return _Portfolio(columns, keys[first_rows], first_rows, group, columns.count_incomplete(present))


def _tabulate_premiums(
    portfolio: _Portfolio,
    fit: CredibilityFit,
    own: Premiums,
    levels: list[tuple[Any, Any]],
    settings: Settings,
) -> Scored:
    cells = _cells(own, own.credibility, settings) | _ranks(own, portfolio, settings)
    cells = _estimates(cells, own) | _noise(fit, settings)
    for name, (shares, premium) in zip(settings.nest, levels, strict=True):
        cells |= {f"{name}_level_credibility": shares, f"{name}_level_premium": premium}
    return Scored(tabulate(portfolio.labels, (portfolio.size,), cells), portfolio.missing_rows)


def _tabulate_lines(
    portfolio: _Portfolio, fit: RegressionFit, own: VectorPremiums, settings: Settings
) -> Scored:
    terms = ["intercept", *settings.covariates]
    cells = _cells(own, own.credibility.diagonal(0, 1, 2), settings) | _ranks(own, portfolio, settings)
    if settings.at:
        point = [finite_number(f"--at {name}", settings.at[name]) for name in settings.covariates]
        line = fit.predict(np.array([point]), own)
        more = _cells(line, np.full_like(line.mean, np.nan), settings) | _ranks(line, portfolio, settings)
        cells, terms = {name: np.hstack([x, more[name]]) for name, x in cells.items()}, [*terms, "prediction"]
    estimates = _estimates(cells, own)
    labels = each_with(portfolio.labels, pl.Series("term", terms))
    rows = _lines_at_rows(portfolio, fit, own, settings) if settings.per_row else None
    return Scored(
        tabulate(labels, (portfolio.size, len(terms)), estimates), portfolio.missing_rows, rows=rows
    )


def _lines_at_rows(
    portfolio: _Portfolio, fit: RegressionFit, own: VectorPremiums, settings: Settings
) -> pl.DataFrame:
    """Each row's group's line, at that row's covariates."""
    line = fit.predict(portfolio.with_covariates(settings)["covariates"], own, group=portfolio.group)
    cells = _cells(line, np.full_like(line.mean, np.nan), settings)
    estimates = _estimates(cells, own, portfolio.group) | _noise(fit, settings)
    return tabulate(portfolio.columns.frame.select(ROW), line.mean.shape, estimates)


def _noise(fit: CredibilityFit | RegressionFit, settings: Settings) -> dict[str, np.ndarray]:
    """For `--per-row`: how far a value of weight 1 may lie from its group's mean, and a bound on it."""
    if not settings.per_row:
        return {}
    half_width = critical_value(1 - settings.level, fit.adjusted.within_df) * np.sqrt(fit.within)
    return {NOISE: np.ravel(half_width), FLOOR: np.array([0 if fit.adjusted.nonnegative else -np.inf])}


def _cells(own: Any, shares: Any, settings: Settings) -> dict[str, Any]:
    cells = {"raw": own.raw, "prior_mean": own.prior_mean, "credibility": shares, "plugin_sd": own.plugin_sd}
    cells |= summaries(own, settings.level)
    if settings.threshold is not None:
        cells["exceeds"] = 1 - own.distribution.cdf(settings.threshold)
    return cells | decisions.of_rows(
        own.distribution, decisions.reference(settings, lambda: own.prior_mean), settings
    )


def _ranks(own: Any, portfolio: _Portfolio, settings: Settings) -> dict[str, Any]:
    return decisions.of_ranks(lambda: own.ranks, portfolio.columns, settings)


def _estimates(cells: dict[str, Any], own: Any, groups: Any = slice(None)) -> dict[str, Any]:
    ndim = cells["posterior_mean"].ndim - 1
    return cells | {name: per_event(getattr(own, name)[groups], ndim) for name in ("weight", "status")}
