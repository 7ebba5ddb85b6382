"""The models that have a likelihood: fit a prior or take a saved one, and tabulate the posteriors."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import polars as pl

from jaxbayes import distributions, likelihoods
from jaxbayes.core import xp
from jaxbayes.core.devices import spread
from jaxbayes.core.layout import pad
from jaxbayes.core.records import map_numbers
from jaxbayes.inference.bayes.posteriors import fitted_posterior, partly_fitted_posterior
from jaxbayes.inference.engines.posterior import Posterior
from jaxbayes.inference.fit import fit
from jaxbayes.inference.predictor import Predictor
from jaxbayes.inference.result import Fit
from jaxbayes.saving.fields import Fields, plain
from jaxbayes.saving.fits import fit_document, read_fit
from jaxbayes.tables import covariates, priors
from jaxbayes.tables.columns import Columns
from jaxbayes.tables.description import describe
from jaxbayes.tables.groups import padded, pool
from jaxbayes.tables.pooling import Groups
from jaxbayes.tables.recognition import COUNTED
from jaxbayes.tables.result import Analysis, Estimates, Scored, Scorer, require_information, tabulate
from jaxbayes.tables.settings import LEARNED, MODELS, Settings


def _in_float64[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Rows that are spread over devices would otherwise fall to float32."""
    return jax.enable_x64(True)(function)


def _placed(data: likelihoods.Likelihood) -> likelihoods.Likelihood:
    return spread(padded(data, jax.local_device_count()))


@_in_float64
def analyse(columns: Columns, settings: Settings) -> Analysis:
    """Each group's posterior under a prior fitted to all of them."""
    groups, counts = pool(columns, settings), covariates.frequencies(columns)
    data = _placed(groups.data)
    length = data.batch_shape[0]
    fit_noise = settings.model == "location" and settings.structure.noise_scale is None
    if fit_noise and settings.prior in LEARNED:  # which take the noise as known
        data, fit_noise = fit(data, distributions.Normal, method="ml", fit_noise=True).data, False
    known = covariates.of_groups(columns, settings.structure, groups, length)
    options = {"covariates": known, "trend": settings.structure.trend, "spread": settings.structure.spread}
    fitted = fit_prior(data, pad(counts, length, 0), settings, **options, fit_noise=fit_noise)
    require_information(fitted.status)
    if settings.model == "location":
        used: Any = fitted.data if fit_noise else data
        groups = groups._replace(data=groups.data.with_noise_scale(np.ravel(used.noise.scale)[0]))
    cells = {name: np.asarray(values) for name, values in fitted_summaries(fitted, settings).items()}
    return conclude(score(groups, cells, counts), jax.device_get(fitted), groups.data, settings)


def fit_prior(data: Any, counts: Any, settings: Settings, **options: Any) -> Fit:
    """`fit`, as the settings ask."""
    hyperprior = priors.hyperprior(settings.structure)
    return fit(
        data, priors.prior(settings), method=settings.method, hyperprior=hyperprior, weights=counts, **options
    )


def conclude(scored: Scored, fitted: Fit, data: Any, settings: Settings) -> Analysis:
    """The analysis, for a fit to padded `data`."""
    count = data.batch_shape[0]
    prior, weights = map_numbers(  # covariates give each row a prior, the padding's too
        lambda x, event_ndim: x[:count] if np.ndim(x) > event_ndim else x, (fitted.prior, fitted.weights)
    )

    def document() -> dict[str, Any]:
        saved = fit_document(fitted.predictor) | {"components": None}
        if settings.model == "location":
            saved["noise_scale"] = plain(np.reshape(data.noise.scale, ()))
        if data.event_shape:
            saved["components"] = scored.table[: data.event_shape[0], 1].cast(pl.String).to_list()
        return saved

    trimmed = fitted.replace(
        data=data.with_noise_correlation(fitted.noise_correlation), prior=prior, weights=weights
    )
    return Analysis(scored, trimmed, lambda: describe(fitted, data, settings), document)


def scorer(document: Fields, settings: Settings) -> Scorer:
    """Posteriors under a saved prior."""
    saved, structure = read_fit(document), settings.structure
    components = found.labels() if (found := document.optional("components")) else None
    terms = saved.basis.terms if saved.basis else ()
    event = getattr(saved.prior, "event_shape", ())
    if (
        [(name, levels is not None) for name, levels, *_ in terms]
        != [(name, name in structure.categorical) for name in structure.covariates]
        or event != (() if components is None else (len(components),))
        or bool(event) != (settings.model in ("multinomial", "multivariate"))
        or (saved.noise_scale is not None) != (settings.model == "location")
        or (saved.coverage is not None) != (settings.prior in LEARNED)
    ):
        raise document.complain("a fit of the model that the settings describe")
    if saved.noise_scale is not None:
        structure = structure._replace(noise_scale=float(saved.noise_scale))

    settings = dataclasses.replace(settings, structure=structure)

    @_in_float64
    def apply(columns: Columns) -> Scored:
        columns = covariates.with_saved_levels(columns, terms)
        groups = pool(columns, settings, components)
        data = _placed(groups.data)
        known = covariates.of_groups(columns, structure, groups, data.batch_shape[0])
        if settings.is_two_stage and COUNTED in columns.frame.columns and columns.frame[COUNTED].any():
            posterior = _counted_once(saved, data, known, columns, settings, components)
        else:
            posterior = saved.apply(data, known)
        cells = {
            name: np.asarray(x) for name, x in saved_summaries(saved, posterior, known, settings).items()
        }
        return score(groups, cells, covariates.frequencies(columns))

    return apply


def _counted_once(
    saved: Predictor,
    data: Any,
    known: Any,
    columns: Columns,
    settings: Settings,
    components: list[str] | None,
) -> Posterior:
    """The posterior of groups that pool some rows which a two-stage fit has counted already."""
    prior, numbers = saved.prior_for(data, known), MODELS[settings.model].numbers
    if columns.frame[COUNTED].all():
        return fitted_posterior(data, prior, saved.status)

    blank = 0 if settings.model == "multinomial" else np.nan  # a missing count blanks its whole group

    def part(rows: pl.Expr) -> likelihoods.Likelihood:
        frame = columns.frame.with_columns(pl.when(rows).then(role).otherwise(blank) for role in numbers)
        return _placed(pool(columns._replace(frame=frame), settings, components).data)

    return partly_fitted_posterior(data, part(pl.col(COUNTED)), part(~pl.col(COUNTED)), prior, saved.status)


def saved_summaries(saved: Any, posterior: Posterior, known: Any, settings: Settings) -> dict[str, Any]:
    """The columns that come from new rows' posteriors, given their `known` covariates."""
    cells = _summaries(posterior, settings)
    if _has_blup(posterior.data, settings) and saved.mean_covariance is not None:
        cells["blup_se"] = saved.blup_se_of(posterior, known)
    return cells


def fitted_summaries(fitted: Fit, settings: Settings) -> dict[str, Any]:
    """The columns that come from the posterior of the fitted rows."""
    cells = _summaries(fitted.posterior(), settings)
    return cells | {"blup_se": fitted.blup_se} if _has_blup(fitted.data, settings) else cells


def score(groups: Groups, cells: dict[str, Any], counts: np.ndarray | None) -> Scored:
    """The groups' own columns, and those from their posteriors."""
    cells = dict.fromkeys(Estimates._fields) | cells | {"raw": groups.raw, "weight": groups.weight}
    if counts is not None:
        cells["frequency"] = counts
    table = tabulate(groups.labels, groups.data.batch_shape + groups.data.event_shape, cells)
    return Scored(table, groups.missing_rows, groups.notes)


def _summaries(posterior: Posterior, settings: Settings) -> dict[str, Any]:
    level, threshold = settings.level, settings.structure.threshold
    per_group = (slice(None), *[None] * len(posterior.event_shape))
    credibility, prior_mean = posterior.linear_form()
    cells = {
        "prior_mean": prior_mean,
        "credibility": credibility[per_group] if credibility.ndim == 1 else credibility.diagonal(0, 1, 2),
        "posterior_mean": posterior.mean,
        "posterior_sd": posterior.sd,
        "status": posterior.status[per_group],
    }
    cells["lower"], cells["upper"] = posterior.interval(level)
    if threshold is not None:
        cells["exceeds"] = posterior.exceeds(threshold)
    if settings.has_error_rates:
        cells["lfdr"], cells["lfsr"] = map(xp.exp, posterior.log_error_rates())
    if isinstance(posterior.data, likelihoods.Variance):
        updated: Any = posterior.moderated
        cells |= {"moderated_variance": updated.centre, "moderated_df": updated.df}
    return cells


def _has_blup(data: likelihoods.Likelihood, settings: Settings) -> bool:
    plug_in = settings.prior == "normal" and settings.method != "bayes" and settings.model != "location"
    return plug_in and not isinstance(data, likelihoods.Location)
