"""`jaxbayes compare`: the priors of a model, on one table."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxbayes.inference.checks.comparison import CLEAR_ERRORS, CLEAR_GAP, Comparison, compare
from jaxbayes.tables.estimators import covariates
from jaxbayes.tables.estimators.groups import pool
from jaxbayes.tables.estimators.posteriors import with_fitted_noise
from jaxbayes.tables.input.columns import Table
from jaxbayes.tables.models import priors
from jaxbayes.tables.models.catalogue import model_of
from jaxbayes.tables.options.schema import Settings
from jaxbayes.tables.roles.assign import assign_roles
from jaxbayes.tables.wording import counted


def report(table: Table, candidates: Sequence[Settings]) -> list[str]:
    """The lines to print, for settings that differ in their prior alone."""
    settings, model = candidates[0], model_of(candidates[0])
    columns = model.review(assign_roles(table, settings), settings)
    data = pool(columns, settings).data
    if model.has_noise_scale and settings.noise_scale is None:
        data = with_fitted_noise(data)
    named: Mapping[str, Any] = {each.prior: priors.prior(model, each) for each in candidates}
    found = compare(data, named, weights=covariates.frequencies(columns), method=settings.method)
    heading = f"{settings.model}, {counted(data.batch_shape[0], 'group')}, fitted by {settings.method}"
    return [heading, "", repr(found), "", _verdict(found), *table.notes, *columns.notes]


def _verdict(found: Comparison) -> str:
    best = found.names[found.best]
    errors = f"{CLEAR_ERRORS} standard errors"
    if close := [name for name, x in zip(found.names, found.close, strict=True) if x and name != best]:
        return f"The {best} prior predicts best. Within {errors} of it, or {CLEAR_GAP}: {', '.join(close)}."
    return f"The {best} prior predicts best, by more than {errors}."
