"""Saved fits as files, and what a saved table fit does with new rows."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from jaxbayes.inference.result import Fit
from jaxbayes.saving.fields import Fields
from jaxbayes.saving.fits import SavedFit, fit_document, read_fit
from jaxbayes.tables import credibility, posteriors, slices, writing
from jaxbayes.tables.columns import Columns, assign_roles, numbered
from jaxbayes.tables.frames import adopt
from jaxbayes.tables.result import Analysis, Description, Scorer, counted, in_users_names, with_ranks
from jaxbayes.tables.settings import MODELS, SETTING_TYPES, Settings, require_types

FORMAT = 1
_CHANGEABLE = ("columns", "level", "threshold", "at")


def table_document(analysis: Analysis, columns: Columns, settings: Settings) -> dict[str, Any]:
    """A table's fit, with settings that name every column that it read."""
    structure, model = settings.structure, MODELS[settings.model]
    found = {
        role: name
        for role, name in columns.names.items()
        if role in model.roles or model.wildcard_covers(role)
    }
    mapping = {
        role: str(name)
        for role, name in {**settings.columns, **found}.items()
        if role in columns.frame.columns
    }
    if "group" not in settings.columns:  # new rows can do without it
        mapping.pop("group", None)
    roles = zip(numbered("covariate", structure.covariates), structure.covariates, strict=True)
    categorical = tuple(name for role, name in roles if columns.frame[role].dtype == pl.String)
    structure = structure._replace(categorical=categorical)
    if not isinstance(structure.hyperprior, str):
        structure = structure._replace(hyperprior=None)
    kept = {"model": settings.model, "prior": settings.prior, "method": settings.method, "columns": mapping}
    kept |= {"level": settings.level, **structure.given} | (
        {} if settings.by is None else {"by": settings.by}
    )
    kept = {name: list(value) if isinstance(value, tuple) else value for name, value in kept.items()}
    return {"format": FORMAT, "settings": kept, "fit" if settings.by is None else "fits": analysis.document()}


@dataclasses.dataclass(frozen=True, repr=False)
class SavedTableFit:
    """What `load` gives for a fit that `shrink` or the command line made."""

    document: dict[str, Any]

    def apply(
        self,
        table: Any,
        *,
        columns: Mapping[str, str | float] | None = None,
        level: float | None = None,
        threshold: float | None = None,
        at: Mapping[str, float] | None = None,
    ) -> Any:
        """The posteriors of new rows, in the same kind of table. The other arguments replace saved ones."""
        settings = self.settings({"columns": columns, "level": level, "threshold": threshold, "at": at})
        adopted, restore = adopt(table)
        rows = assign_roles(adopted, settings, saved=True)
        return restore(in_users_names(with_ranks(self.scorer(settings)(rows).table), rows.names))

    def settings(self, changes: Mapping[str, Any]) -> Settings:
        """The saved settings, with those changes that leave the fit as it is."""
        saved = Fields(self.document).field("settings").of_type(dict)
        require_types(saved, SETTING_TYPES, "its settings")
        given = {name: changes[name] for name in _CHANGEABLE if changes.get(name) not in (None, {})}
        settings = Settings.checked(
            **saved | given | {"columns": saved.get("columns", {}) | given.get("columns", {})}
        )
        for role in {"weight", "tariff"} & (settings.columns.keys() - saved.get("columns", {}).keys()):
            raise ValueError(f"the saved fit had no {role}, so its new rows can have none")
        return settings

    def scorer(self, settings: Settings) -> Scorer:
        """The function from columns to estimates."""
        read = credibility.scorer if settings.model == "credibility" else posteriors.scorer
        if settings.by is None:
            return read(Fields(self.document).field("fit"), settings)
        fits = Fields(self.document).field("fits")
        return slices.scorer(
            {name: read(fits.field(name), settings) for name in fits.of_type(dict)}, settings
        )

    def describe(self, settings: Settings, groups: int) -> Description:
        """What the summary of `apply` says."""
        prior = "" if settings.prior == "none" else f"{settings.prior} prior, "
        slices = "" if settings.by is None else f" for each {settings.by}"
        known = (
            "include the uncertainty of the prior's parameters"
            if settings.method == "bayes"
            else "treat the saved prior as known"
        )
        if settings.model == "credibility":
            known = "include the prior mean's error, but take the variances as known"
        lines = [
            ("Model", f"{settings.model}, {counted(groups, 'group')}"),
            ("Saved fit", f"{prior}fitted by {settings.method}{slices}"),
            ("Uncertainty", f"the sd and the {100 * settings.level:g}% intervals {known}"),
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
    if not (isinstance(fit, Fit) or hasattr(fit, "document")):
        raise TypeError(f"save takes what fit, shrink or load returned, but got {type(fit).__name__}")
    document = (
        {"format": FORMAT, "settings": None, "fit": fit_document(fit)}
        if isinstance(fit, Fit)
        else fit.document
    )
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


def load(path: str | os.PathLike[str]) -> SavedFit | SavedTableFit:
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
            return saved
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not a saved fit: {error}") from None
    raise ValueError(f"{path} has format {version}, but this jaxbayes reads format {FORMAT}; upgrade it")
