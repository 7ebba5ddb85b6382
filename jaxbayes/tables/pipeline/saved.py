"""Saved fits as files, and what a saved table fit does with new rows."""

import dataclasses
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import polars as pl

from jaxbayes.inference.predictor import Predictor
from jaxbayes.saving.fields import parse, read_status, require
from jaxbayes.saving.fits import fit_document, read_fit
from jaxbayes.tables.estimators import slices
from jaxbayes.tables.estimators.result import Analysis, Description, Scorer, with_s_values
from jaxbayes.tables.input.columns import Columns, numbered
from jaxbayes.tables.models.catalogue import checked_settings, model_of
from jaxbayes.tables.options.fields import Count, checked, options
from jaxbayes.tables.options.keywords import errors_in_keywords, takes_settings
from jaxbayes.tables.options.schema import Settings, means_none
from jaxbayes.tables.output import writing
from jaxbayes.tables.output.decisions import only_hits
from jaxbayes.tables.pipeline import stages
from jaxbayes.tables.pipeline.frames import adopt
from jaxbayes.tables.roles import fitted_rows
from jaxbayes.tables.roles.assign import assign_roles
from jaxbayes.tables.roles.history import past_rows, set_aside, without_departed
from jaxbayes.tables.wording import counted
lazy from jaxbayes.inference.mixed.predictor import MixedPredictor
lazy from jaxbayes.saving.mixed import mixed_document, read_mixed

FORMAT = 1


class _Version(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]


class _File(_Version):
    """The top level of a saved fit."""

    settings: dict[str, Any] | None
    """None for a fit of arrays."""
    fit: dict[str, Any] = {}
    fits: dict[str, dict[str, Any]] = {}
    digests: dict[str, Annotated[list[Count], msgspec.Meta(min_length=3, max_length=3)]] | None = None


def table_document(analysis: Analysis, columns: Columns, settings: Settings) -> dict[str, Any]:
    """A table's fit, with settings that name every column that it read."""
    model = model_of(settings)
    used = {*columns.frame.columns, "frequency"}  # new rows would be asked about one that is switched off
    mapping = {role: str(name) for role, name in settings.columns.items() if role in used}
    for role, name in columns.names.items():
        # New rows can do without a group, unless the user named it.
        if role in mapping or (model.has_role(role) and role != "group"):
            mapping[role] = name
    if settings.formula:  # which names the response
        del mapping["value"]
        if not settings.per_row:  # these were about effects, and a saved fit gives rows
            settings = settings.replace(log=None, threshold=None)
    roles = zip(numbered("covariate", settings.covariates), settings.covariates, strict=True)
    given = settings.replace(
        columns=mapping,
        categorical=tuple(name for role, name in roles if columns.frame[role].dtype == pl.String),
        hyperprior=settings.hyperprior if isinstance(settings.hyperprior, str) else None,
        at={} if settings.predict else settings.at,
    ).given
    kept = {name: x for name, x in given.items() if options(Settings)[name].about.saved}
    return {
        "format": FORMAT,
        "settings": msgspec.json.decode(msgspec.json.encode(kept | {"level": settings.level})),
        "digests": None if settings.formula else fitted_rows.digests(columns, settings),
        "fit" if settings.by is None else "fits": analysis.document(),
    }


@dataclasses.dataclass(frozen=True, repr=False)
class SavedTableFit:
    """What `load` gives for a fit that `shrink` or the command line made."""

    document: dict[str, Any]

    @takes_settings(applying=True)
    def apply(self, table: Any, *, history: Any = None, **changes: Any) -> Any:
        """The posteriors of new rows, in the same kind of table, as from `jaxbayes apply`.

        `history` holds earlier rows, which count towards the table's groups.
        """
        with errors_in_keywords():
            settings = self.settings(changes)
            adopted, restore = adopt(table, settings)
            rows = assign_roles(adopted, settings, saved=True)
            counted_now = self.counted_slices([rows], settings, has_history=history is not None)
            rows = fitted_rows.marked(rows, counted_now)
            if history is not None:
                rows = self._with_history(rows, history, counted_now, settings)
            result = with_s_values(stages.finished(self.scorer(settings)(rows), rows, settings))
            return restore(result if settings.hits is None else only_hits([result], settings)[0], rows)

    def _with_history(
        self, rows: Columns, history: Any, counted_now: Iterable[str], settings: Settings
    ) -> Columns:
        as_fitted = self.history_settings(settings)
        past = past_rows(adopt(history, as_fitted)[0], as_fitted, rows)
        counted_before = self.counted_slices([past], settings, has_history=True)
        fitted_rows.refuse_both(counted_now, counted_before, settings)
        earlier = set_aside(fitted_rows.marked(past, counted_before).frame, rows)
        frame = pl.concat([rows.frame, earlier], how="diagonal_relaxed")
        return without_departed(rows._replace(frame=frame))[0]

    @property
    def _file(self) -> _File:
        return parse(self.document, _File, "")

    def settings(self, changes: Mapping[str, Any]) -> Settings:
        """The saved settings, with those changes that leave the fit as it is."""
        saved = self._file.settings or {}
        fitted = checked_settings(saved, "its settings")
        changeable = {name: option for name, option in options(Settings).items() if option.about.applies}
        given = {name: x for name, x in checked(changeable, changes).items() if x != {}}
        named, model = given.get("columns", {}), model_of(fitted)
        for role in sorted({"weight", "tariff"} & {*model.optional} & named.keys()):
            if role in fitted.columns and means_none(named[role]):
                raise ValueError(f"the saved fit had a {role}, so its new rows need one")
            if role not in fitted.columns and not means_none(named[role]):
                raise ValueError(f"the saved fit had no {role}, so its new rows can have none")
        if "at" in given and "predict" in model.options:
            raise ValueError("apply takes --at for credibility only; give a row without data to predict it")
        replaced = model.displaced_by(named)
        columns = {role: name for role, name in fitted.columns.items() if role not in replaced} | named
        effect = {} if "estimate" not in named else {"effect": None}
        at: dict[str, Any] = {"at": {}} if given.get("per_row") and "at" not in given else {}
        given |= {"per_row": True} if fitted.formula else {}
        return checked_settings(saved | effect | at | given | {"columns": columns})

    def history_settings(self, settings: Settings) -> Settings:
        """A history has the columns that the fit read, and is read as the new rows are."""
        return self.settings({"all_rows": settings.all_rows, "missing": settings.missing})

    def counted_slices(
        self, batches: Iterable[Columns], settings: Settings, *, has_history: bool
    ) -> dict[str, int]:
        """Where these are the fit's own rows. New rows do not move a plug-in prior, so it need not look."""
        known = self._file.digests if has_history or settings.is_two_stage else None
        return fitted_rows.counted_slices(known or {}, batches, settings)

    def scorer(self, settings: Settings) -> Scorer:
        """The function from columns to estimates."""
        estimator = stages.estimator_for(settings)
        if settings.by is None:
            return estimator.scorer(self._file.fit, "fit", settings)
        require(self._file.fits, "fits", "one fit for each slice")
        return slices.scorer(self._file.fits, settings, estimator)

    def describe(self, settings: Settings, groups: int) -> Description:
        """What the summary of `apply` says."""
        prior = "" if settings.prior == "none" else f"{settings.prior} prior, "
        slices = "" if settings.by is None else f" for each {settings.by}"
        fits = [self._file.fit] if settings.by is None else self._file.fits.values()
        lines = [
            ("Model", f"{settings.model}, {counted(groups, 'row' if settings.formula else 'group')}"),
            ("Saved fit", f"{prior}fitted by {settings.method}{slices}"),
            stages.estimator_for(settings).uncertainty(settings, fits),
        ]
        return Description(
            lines,
            0 if settings.by else int(read_status(self._file.fit["status"], "fit.status")),
            at_boundary="The saved fit is on its boundary: in some way its groups did not differ.",
            left_out="would be left out of a fit",
        )

    def __repr__(self) -> str:
        return f"SavedTableFit({self.document['settings']})"


def save(fit: Any, path: str | os.PathLike[str]) -> None:
    """Write what `fit`, `shrink` or `load` returned to a JSON file, which holds none of the rows.

    Args:
        fit: any of those, or a fit's `predictor`.
        path: of the file, which is replaced if it exists.

    Example:
        >>> import os, tempfile
        >>> fitted = jb.fit(likelihoods.Normal([-3, 0, 3], 1), dist.Normal, method="ml")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jb.save(fitted, f"{folder}/fit.json")
        ...     os.listdir(folder)
        ['fit.json']
    """
    if isinstance(fit, Predictor):
        digest = (predictor := fit.predictor).digest
        fitted = fit_document(predictor) | {"digest": None if digest is None else digest.tolist()}
        document = {"format": FORMAT, "settings": None, "fit": fitted}
    elif isinstance(getattr(fit, "predictor", fit), MixedPredictor):
        document = {"format": FORMAT, "settings": None, "fit": mixed_document(getattr(fit, "predictor", fit))}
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


def load(path: str | os.PathLike[str]) -> Predictor | MixedPredictor | SavedTableFit:
    """Read a saved fit. Its `apply` takes what the original took: a likelihood, or a table.

    Args:
        path: of a file that `save` or `jaxbayes fit --save` wrote.

    Example:
        >>> import tempfile
        >>> fitted = jb.fit(likelihoods.Normal([-3, 0, 3], 1), dist.Normal, method="ml")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jb.save(fitted, f"{folder}/fit.json")
        ...     saved = jb.load(f"{folder}/fit.json")
        >>> saved.apply(likelihoods.Normal([6], 1)).mean.round(3)
        array([5.])
    """
    content = Path(path).read_bytes()
    try:
        document = json.loads(content)
        if (version := parse(document, _Version, "").format) <= FORMAT:
            if (file := parse(document, _File, "")).settings is None:
                return (read_mixed if "formula" in file.fit else read_fit)(file.fit, "fit")
            saved = SavedTableFit(document)
            saved.scorer(saved.settings({}))  # so that damage is found now
            return saved
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not a saved fit: {error}") from None
    raise ValueError(f"{path} has format {version}, but this jaxbayes reads format {FORMAT}; upgrade it")
