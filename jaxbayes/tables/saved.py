"""Saved fits as files, and what a saved table fit does with new rows."""

import dataclasses
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from jaxbayes.inference.predictor import Predictor
from jaxbayes.saving.fields import Fields
from jaxbayes.saving.fits import fit_document, read_fit
from jaxbayes.tables import credibility, posteriors, recognition, slices, writing
from jaxbayes.tables.columns import Columns, numbered
from jaxbayes.tables.frames import adopt
from jaxbayes.tables.history import past_rows, set_aside, without_departed
from jaxbayes.tables.passthrough import with_kept
from jaxbayes.tables.result import Analysis, Description, Scorer, counted, uncertainty, with_ranks
from jaxbayes.tables.roles import assign_roles
from jaxbayes.tables.settings import MODELS, SETTING_TYPES, Settings, means_none, require_types

FORMAT = 1
_CHANGEABLE = ("columns", "level", "threshold", "at", "keep")


def table_document(analysis: Analysis, columns: Columns, settings: Settings) -> dict[str, Any]:
    """A table's fit, with settings that name every column that it read."""
    structure, model = settings.structure, MODELS[settings.model]
    used = {*columns.frame.columns, "frequency"}  # new rows would be asked about one that is switched off
    mapping = {role: str(name) for role, name in settings.columns.items() if role in used}
    for role, name in columns.names.items():
        # New rows can do without a group, unless the user named it.
        if role in mapping or model.wildcard_covers(role) or (role in model.roles and role != "group"):
            mapping[role] = name
    roles = zip(numbered("covariate", structure.covariates), structure.covariates, strict=True)
    structure = structure._replace(
        categorical=tuple(name for role, name in roles if columns.frame[role].dtype == pl.String),
        hyperprior=structure.hyperprior if isinstance(structure.hyperprior, str) else None,
        at=None if structure.predict else structure.at,
        predict=False,
        keep=(),
    )
    kept = {"model": settings.model, "prior": settings.prior, "method": settings.method, "columns": mapping}
    options = {name: list(x) if isinstance(x, tuple) else x for name, x in structure.given.items()}
    document: dict[str, Any] = {"format": FORMAT, "settings": kept | {"level": settings.level} | options}
    document["digests"] = recognition.digests(columns, settings)
    if settings.by is None:
        return document | {"fit": analysis.document()}
    document["settings"]["by"] = settings.by
    return document | {"fits": analysis.document()}


@dataclasses.dataclass(frozen=True, repr=False)
class SavedTableFit:
    """What `load` gives for a fit that `shrink` or the command line made."""

    document: dict[str, Any]

    def apply(
        self,
        table: Any,
        *,
        columns: Mapping[str, str | float | None] | None = None,
        level: float | None = None,
        threshold: float | None = None,
        at: Mapping[str, float] | None = None,
        keep: str | Sequence[str] = (),
        history: Any = None,
        all_rows: bool = False,
    ) -> Any:
        """The posteriors of new rows, in the same kind of table, as from `jaxbayes apply`."""
        changes = {"columns": columns, "level": level, "threshold": threshold, "at": at, "keep": keep}
        settings = self.settings(changes)
        adopted, restore = adopt(table, settings)
        rows = assign_roles(adopted._replace(all_rows=all_rows), settings, saved=True)
        counted_now = self.counted_slices([rows], settings, has_history=history is not None)
        rows = recognition.marked(rows, counted_now)
        if history is not None:
            as_fitted = self.settings({})
            past = past_rows(adopt(history, as_fitted)[0]._replace(all_rows=all_rows), as_fitted, rows)
            counted_before = self.counted_slices([past], settings, has_history=True)
            recognition.refuse_both(counted_now, counted_before, settings)
            earlier = set_aside(recognition.marked(past, counted_before).frame, rows)
            frame = pl.concat([rows.frame, earlier], how="diagonal_relaxed")
            rows, _ = without_departed(rows._replace(frame=frame))
        result = with_kept(with_ranks(self.scorer(settings)(rows).table), rows)
        return restore(result, rows)

    def settings(self, changes: Mapping[str, Any]) -> Settings:
        """The saved settings, with those changes that leave the fit as it is."""
        saved = Fields(self.document).field("settings").of_type(dict)
        require_types(saved, SETTING_TYPES, "its settings")
        fitted = Settings.checked(**saved)
        given = {name: changes[name] for name in _CHANGEABLE if changes.get(name) not in (None, {})}
        named, model = given.get("columns", {}), MODELS[fitted.model]
        for role in sorted({"weight", "tariff"} & named.keys()):
            if role in fitted.columns and means_none(named[role]):
                raise ValueError(f"the saved fit had a {role}, so its new rows need one")
            if role not in fitted.columns and not means_none(named[role]):
                raise ValueError(f"the saved fit had no {role}, so its new rows can have none")
        if "at" in given and fitted.model != "credibility":
            raise ValueError("apply takes --at for credibility only; give a row without data to predict it")
        replaced = {way for role in named for way in model.ways_to_give(model.stand_ins.get(role, role))}
        columns = {role: name for role, name in fitted.columns.items() if role not in replaced} | named
        return Settings.checked(**saved | given | {"columns": columns})

    def counted_slices(
        self, batches: Iterable[Columns], settings: Settings, *, has_history: bool
    ) -> dict[str, int]:
        """Where these are the fit's own rows. New rows do not move a plug-in prior, so it need not look."""
        known = recognition.read_digests(Fields(self.document))
        return recognition.counted_slices(
            known if has_history or settings.is_two_stage else {}, batches, settings
        )

    def scorer(self, settings: Settings) -> Scorer:
        """The function from columns to estimates."""
        read = credibility.scorer if settings.model == "credibility" else posteriors.scorer
        if settings.by is None:
            return read(Fields(self.document).field("fit"), settings)
        return slices.scorer(Fields(self.document).field("fits"), settings, read)

    def describe(self, settings: Settings, groups: int) -> Description:
        """What the summary of `apply` says."""
        prior = "" if settings.prior == "none" else f"{settings.prior} prior, "
        slices = "" if settings.by is None else f" for each {settings.by}"
        fits = [self.document["fit"]] if settings.by is None else self.document["fits"].values()
        lines = [
            ("Model", f"{settings.model}, {counted(groups, 'group')}"),
            ("Saved fit", f"{prior}fitted by {settings.method}{slices}"),
            *uncertainty(settings, adjusted=all("adjusted" in fit for fit in fits)),
        ]
        status = 0 if settings.by else Fields(self.document).field("fit").field("status").status()
        return Description(
            lines,
            status,
            at_boundary="The saved fit is on its boundary: in some way its groups did not differ.",
            left_out="would be left out of a fit",
        )

    def __repr__(self) -> str:
        return f"SavedTableFit({self.document['settings']})"


def save(fit: Any, path: str | os.PathLike[str]) -> None:
    """Write what `fit`, `shrink` or `load` returned to a JSON file, which holds none of the rows."""
    if isinstance(fit, Predictor):
        digest = (predictor := fit.predictor).digest
        fitted = fit_document(predictor) | {"digest": None if digest is None else digest.tolist()}
        document = {"format": FORMAT, "settings": None, "fit": fitted}
    elif hasattr(fit, "document"):
        document = fit.document
    else:
        raise TypeError(f"save takes what fit, shrink or load returned, but got {type(fit).__name__}")
    with writing.staged([os.fspath(path)]) as scratch:
        write(document, scratch[os.fspath(path)])


def write(document: dict[str, Any], path: Path) -> None:
    """Indented JSON, with each list of numbers on one line."""
    try:
        text = json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise ValueError("the fit holds a number that is not finite, so it cannot be saved") from None
    text = re.sub(r"\[\n([-+\d.e,\s]+)\]", lambda found: f"[{' '.join(found[1].split())}]", text)
    path.write_text(text + "\n", encoding="utf-8")


def load(path: str | os.PathLike[str]) -> Predictor | SavedTableFit:
    """Read a saved fit. Its `apply` takes what the original took: a likelihood, or a table."""
    content = Path(path).read_bytes()
    try:
        document = Fields(json.loads(content))
        if (version := document.field("format").of_type(int)) < 1:
            raise document.field("format").complain("at least 1")
        if version <= FORMAT and document.optional("settings") is None:
            return read_fit(document.field("fit"))
        if version <= FORMAT:
            saved = SavedTableFit(document.value)
            saved.scorer(saved.settings({}))  # so that damage is found now
            recognition.read_digests(document)
            return saved
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not a saved fit: {error}") from None
    raise ValueError(f"{path} has format {version}, but this jaxbayes reads format {FORMAT}; upgrade it")
