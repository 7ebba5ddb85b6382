"""Mixed models: a fit gives a row for each effect, and a saved fit one for each row of the input."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import polars as pl

from jaxbayes.core.status import Status, warn_if_unreliable
from jaxbayes.inference.mixed.design import Design, Layout
from jaxbayes.inference.mixed.fit import fit_mixed
from jaxbayes.inference.mixed.formula import Formula, parse
from jaxbayes.inference.mixed.matrices import Labels, Predictors
from jaxbayes.inference.mixed.predictor import MixedPredictor
from jaxbayes.inference.mixed.result import MixedFit
from jaxbayes.saving.fields import require
from jaxbayes.saving.mixed import mixed_document, read_mixed
from jaxbayes.tables.estimators import decisions
from jaxbayes.tables.estimators.mixed_description import describe, uncertainty
from jaxbayes.tables.estimators.result import Analysis, Scored, Scorer, summaries, tabulate
from jaxbayes.tables.input.columns import ROW, Columns, numbered
from jaxbayes.tables.input.labels import each_with, index_labels
from jaxbayes.tables.input.spelling import as_saved, on_lookalikes, spelt
from jaxbayes.tables.models.mixed import observations
from jaxbayes.tables.models.predictive import NOISE, POWER
from jaxbayes.tables.options.schema import Settings

__all__ = ["analyse", "scorer", "uncertainty"]


def analyse(columns: Columns, settings: Settings) -> Analysis:
    """Each level's effects."""
    columns.require_usable()
    formula = parse(str(settings.formula))
    data, fit_noise, size = observations(columns, settings)
    predictors = _predictors(columns, formula)
    fit = fit_mixed(data, formula, predictors, settings.method, fit_noise, settings.solver, size)
    warn_if_unreliable(fit.status)
    design = fit.pattern.design
    missing = int(
        np.sum(functools.reduce(np.logical_or, map(np.isnan, jax.tree.leaves(data)), ~design.complete))
    )
    rows = _of_rows(fit.predictor, design, columns.frame.select(ROW), settings) if settings.per_row else None
    notes = list(_notes_on_labels(fit.layout))
    if settings.ranks and fit.layout.drift:
        notes.append("A drift's effects belong to different periods, and so have no ranks.")
    effects = pl.concat((_of_effects(fit, name, columns, settings) for name in fit.terms), how="diagonal")
    totals = [x for name in settings.total for x in _totals(fit, name, effects, columns, settings)]
    scored = Scored(effects, missing, notes, rows, pl.concat(totals) if totals else None)
    return Analysis(scored, fit, lambda: describe(fit, settings), lambda: mixed_document(fit.predictor))


def scorer(document: dict[str, Any], place: str, settings: Settings) -> Scorer:
    """Each row's expected response."""
    fit = read_mixed(document, place)
    layout = fit.layout
    require(layout.formula.text == settings.formula, f"{place}.formula", "that of the settings")
    kind = fit.response.name if fit.response else "normal"
    require(kind == settings.model, f"{place}.response", "the model of the settings")
    needed = {*fit.response.noise_names} - settings.given.keys() if fit.response else set()
    require(
        all(fit.parameters.get(x, 0) > 0 for x in needed), f"{place}.parameters", "the model's, and positive"
    )

    def score(columns: Columns) -> Scored:
        columns.require_usable()
        design = Design.new(layout, _predictors(columns, layout.formula, _saved_labels(layout)))
        notes = [
            f"Rows with a {':'.join(factor.blocks[0].factor)} that the fit never saw get its prior, and "
            "so a wider interval."
            for factor, codes in zip(layout.random, [*design.codes, *design.histories], strict=False)
            if codes.min() < 0
        ]
        notes = list(dict.fromkeys(notes))
        if design.inestimable:
            notes.append("Rows in a category, or a combination of them, that had no data get no estimate.")
        table = _of_rows(fit, design, columns.frame.select("group"), settings)
        return Scored(table, int(np.sum(~design.complete)) - design.inestimable, notes)

    return score


def _predictors(
    columns: Columns, formula: Formula, saved: Mapping[str, Sequence[str]] | None = None
) -> Predictors:
    """`saved` has the spellings that a fit knows for each column's labels."""

    def labels(role: str, name: str) -> Labels:
        distinct, codes = index_labels(columns.frame[role])
        if saved is not None:
            return Labels(codes, as_saved(distinct, saved.get(name, ())).to_list())
        is_plain = distinct.dtype.is_float() or distinct.dtype == pl.Datetime
        text = spelt(distinct) if is_plain else distinct.cast(pl.String)
        return Labels.sorted(codes, text.to_list(), columns.levels.get(role, ()))

    values = {
        name: labels(role, name) if columns.frame[role].dtype == pl.String else columns.frame[role].to_numpy()
        for role, name in zip(
            numbered("covariate", formula.value_columns), formula.value_columns, strict=True
        )
    }
    roles = zip(numbered("factor", formula.label_columns), formula.label_columns, strict=True)
    return Predictors(values, {name: labels(role, name) for role, name in roles}, columns.frame.height)


def _saved_labels(layout: Layout) -> dict[str, list[str]]:
    known = [(x.column, layout.categories.get(str(x), ())) for x in layout.formula.variables]
    known += [pair for x in layout.random for pair in zip(x.blocks[0].factor, x.levels, strict=True)]
    return {name: list({x for other, labels in known if other == name for x in labels}) for name, _ in known}


def _notes_on_labels(layout: Layout) -> Iterator[str]:
    for name, labels in _saved_labels(layout).items():
        for word in sorted({"NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL"}.intersection(labels)):
            yield (
                f"In column {name!r}, {word} counts as a label; if it marks a missing one, remove those rows."
            )
        yield from on_lookalikes(pl.Series(labels, dtype=pl.String).sort())


def _of_effects(fit: MixedFit, name: str, columns: Columns, settings: Settings) -> pl.DataFrame:
    """A row for each level and term. A drift's terms are its periods."""
    factor, posterior = fit.layout.random[fit.place_of(name)], fit.posterior(name)
    raw, weight, credibility = fit.own_estimates(name)
    levels, has_data = pl.Series("level", factor.labels), weight.any(axis=1)
    is_drift = factor is fit.layout.drift
    if is_drift and (histories := fit.pattern.histories):
        groups = histories.groups[histories.in_order]
        periods, codes = index_labels(pl.Series("term", histories.periods[histories.in_order]))
        labels = pl.DataFrame({"level": levels.gather(groups), "term": spelt(periods).gather(codes)})
        has_data = np.bincount(groups, has_data)[groups] > 0  # a forecast has its group's
    else:
        labels = each_with(levels.to_frame(), pl.Series("term", fit.terms[name]))
    status = fit.status | np.where(has_data[:, None], 0, Status.NO_DATA)
    cells = {
        "raw": raw,
        "weight": weight,
        "prior_mean": 0 * weight,
        "credibility": credibility,
        "status": status,
    }
    cells |= summaries(posterior.distribution, settings.level, decisions.threshold(settings))
    cells |= decisions.of_rows(posterior.distribution, decisions.reference(settings, lambda: 0.0), settings)
    if not is_drift:
        cells |= decisions.of_ranks(lambda: posterior.ranks, columns, settings)
    return tabulate(labels.select(pl.lit(name).alias("factor"), pl.all()), raw.shape, cells)


def _totals(
    fit: MixedFit, name: str, effects: pl.DataFrame, columns: Columns, settings: Settings
) -> Iterator[pl.DataFrame]:
    """For each factor that has these weights, a row for each term."""
    if name in settings.summands:
        weights = _level_weights(fit, name, columns, settings)
    else:
        chosen = decisions.chosen(name, effects, settings)
        weights = {x: chosen.filter(effects["factor"] == x).to_numpy() for x in fit.terms}
    for factor, own in weights.items():
        total = fit.posterior(factor).total(own.reshape(len(fit.effects[factor]), -1))
        labels = pl.DataFrame({"total": name, "factor": factor, "term": fit.terms[factor]})
        yield labels.hstack(decisions.of_total(total, settings))


def _level_weights(fit: MixedFit, name: str, columns: Columns, settings: Settings) -> dict[str, np.ndarray]:
    """A column's value in each level, for the factors whose levels each have only one."""
    if not (found := decisions.summand(name, columns, settings)):
        raise ValueError(f"with a formula, --total sums effects and not rows, so it cannot take {name!r}")
    values, weights = found[1].frame[found[0]].to_numpy(), {}
    for factor, codes in zip(fit.layout.factors, fit.pattern.design.codes, strict=True):
        own = np.zeros(factor.shape[0])
        own[codes] = values
        if np.array_equal(own[codes], values):
            weights[factor.name] = own
    if not weights:
        raise ValueError(
            f"--total needs one weight for each level of a factor, but {name!r} varies within all"
        )
    return {factor: weights[factor] for factor in fit.terms if factor in weights}


def _of_rows(fit: MixedPredictor, design: Design, labels: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    cells = summaries(fit.expected(design), settings.level, settings.threshold)
    cells["status"] = fit.status | np.where(design.complete, 0, Status.NO_DATA)
    fitted = fit.parameters
    noise = settings.shape or fitted.get("shape") or fitted.get("dispersion")
    constants = {"raw": np.nan, "weight": np.nan, POWER: fitted.get("power", np.nan)}
    constants[NOISE] = noise or np.sqrt(fit.residual_variance or np.nan)
    return tabulate(labels, design.complete.shape, cells | {x: np.array([y]) for x, y in constants.items()})
