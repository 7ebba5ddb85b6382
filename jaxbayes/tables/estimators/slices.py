"""`--by`: a fit for each value of a column. A slice that fails keeps its rows, without estimates."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import polars as pl

from jaxbayes.core.status import Status
from jaxbayes.tables.estimators.batched_fits import fit_together
from jaxbayes.tables.estimators.batched_saved_fits import apply_together
from jaxbayes.tables.estimators.result import Analysis, Description, Estimates, Estimator, Scored, Scorer
from jaxbayes.tables.input.columns import ROW, Columns, group_keys
from jaxbayes.tables.input.spelling import as_saved
from jaxbayes.tables.models.catalogue import model_of
from jaxbayes.tables.options.schema import Settings
from jaxbayes.tables.wording import counted, suggestion

_SHOWN_SLICES = 5
_NO_ESTIMATES = dict.fromkeys(Estimates._fields, pl.lit(None, pl.Float64)) | {
    "status": pl.lit(Status.INVALID.words)
}
_BORROW = "If the slices share a scale, a fit without --by gives a prior for such a new one."


def analyse(columns: Columns, settings: Settings, estimator: Estimator) -> Analysis:
    """Its fit maps each label to that slice's fit, and leaves out the slices that failed."""
    batch = fit_together(columns, settings)
    parts, found = ([batch.scored], batch.analyses) if batch else ([], {})
    labels, failures = columns.frame["by"].unique(maintain_order=True), {}
    rest = labels.filter([label not in found for label in labels])
    for label, rows in _each(columns, columns.frame.filter(pl.col("by").is_in(rest.implode()))):
        try:
            found[label] = estimator.analyse(rows, settings)
            parts.append(_labelled(found[label].scored, rows))
        except ValueError as error:
            failures[label] = f"{settings.by} {label!r} has no fit: {error}"
            parts.append(_no_effects(rows) if settings.formula else _failed(rows))
    if not found:
        raise ValueError(next(iter(failures.values())))
    analyses = {label: found[label] for label in labels if label in found}
    return Analysis(
        _joined(parts, columns),
        {label: analysis.fit for label, analysis in analyses.items()},
        lambda: _describe(analyses, list(failures.values()), settings, estimator),
        lambda: {
            name: x.document() for name, x in zip(_names(labels, analyses), analyses.values(), strict=True)
        },
    )


def scorer(documents: dict[str, Any], settings: Settings, estimator: Estimator) -> Scorer:
    """Each row under its own slice's saved fit."""
    scorers = {name: estimator.scorer(fit, f"fits.{name}", settings) for name, fit in documents.items()}

    def apply(columns: Columns) -> Scored:
        parts, rest = [], columns.frame
        labels = rest["by"].unique()
        saved_names = dict(zip(labels.cast(pl.String), as_saved(labels, scorers), strict=True))
        if (batch := apply_together(documents, columns, settings)) is not None:
            parts, rest = [batch], rest.join(batch.table.select("by"), "by", "anti", maintain_order="left")
        for _, rows in _each(columns, rest):
            if (name := saved_names[rows.frame["by"][:1].cast(pl.String)[0]]) in scorers:
                parts.append(_labelled(scorers[name](rows), rows))
            else:
                note = f"{settings.by} {name!r} has no saved fit{suggestion(name, scorers)}."
                unused = ("prior_mean", "credibility") if settings.formula else ()
                parts.append(Scored(_failed(rows).table.drop(unused), notes=[note, _BORROW]))
        return _joined(parts, columns)

    return apply


def _each(columns: Columns, frame: pl.DataFrame) -> Iterator[tuple[Any, Columns]]:
    for rows in frame.partition_by("by"):
        yield rows["by"][0], columns._replace(frame=rows)


def _names(labels: pl.Series, kept: Mapping[Any, Analysis]) -> list[str]:
    return [name for label, name in zip(labels, labels.cast(pl.String), strict=True) if label in kept]


def _labelled(scored: Scored, rows: Columns) -> Scored:
    def labelled(table: pl.DataFrame) -> pl.DataFrame:
        return table.select(rows.frame["by"].new_from_index(0, table.height), pl.all())

    totals = None if scored.totals is None else labelled(scored.totals)
    return scored._replace(table=labelled(scored.table), totals=totals)


def _failed(rows: Columns) -> Scored:
    roles = [*group_keys(rows.frame), *{"category", "outcome"} & {*rows.frame.columns}]
    return Scored(rows.frame[roles].unique(maintain_order=True).with_columns(**_NO_ESTIMATES))


def _no_effects(rows: Columns) -> Scored:
    labels = dict.fromkeys(("factor", "level", "term"), pl.lit(None, pl.String))
    return Scored(rows.frame.head(1).select("by", **labels, **_NO_ESTIMATES))


def _joined(parts: list[Scored], columns: Columns) -> Scored:
    """The slices' rows, in order of first appearance."""
    table = pl.concat(sorted((part.table for part in parts), key=lambda x: -x.width), how="diagonal_relaxed")
    notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    ordered = table.sort(columns.of_groups(table, ROW)[ROW], maintain_order=True)
    rows, totals = (_stacked(getattr(part, name) for part in parts) for name in ("rows", "totals"))
    return Scored(ordered, sum(part.missing_rows for part in parts), notes, rows, totals)


def _stacked(tables: Iterable[pl.DataFrame | None]) -> pl.DataFrame | None:
    present = [table for table in tables if table is not None]
    return pl.concat(present) if present else None


def _describe(
    analyses: Mapping[Any, Analysis], failures: list[str], settings: Settings, estimator: Estimator
) -> Description:
    shown = {label: analyses[label].describe() for label in list(analyses)[:_SHOWN_SLICES]}
    fits = f"fitted by {settings.method} to {counted(len(analyses), 'value')} of {settings.by}"
    lines = [("Model", f"{settings.model}, {fits}")]
    for label, description in shown.items():
        titles: tuple[str, ...] = ("Posterior",) if settings.is_two_stage else ("Prior", "Between")
        titles += ("Noise",) * (model_of(settings).shape is not None)
        findings = [text for title, text in description.lines if title in titles]
        lines.append((f"  {label}"[:15], description.in_brief or "; ".join(findings)))
    if len(analyses) > len(shown):
        lines.append(("", f"... and {len(analyses) - len(shown):,} more; --save keeps them all"))
    statuses = collections.Counter(Status(int(x.fit.status)).words for x in analyses.values())
    lines.append(("Status", ", ".join(f"{count:,} {words}" for words, count in statuses.most_common())))
    lines.append(estimator.uncertainty(settings))
    notes = [f"{failure}." for failure in failures[:_SHOWN_SLICES]]
    if len(failures) > _SHOWN_SLICES:
        notes.append(f"In all, {len(failures):,} values of {settings.by} have no fit.")
    return Description(lines, Status.OK, notes)
