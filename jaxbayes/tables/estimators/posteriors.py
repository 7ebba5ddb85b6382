"""The models that have a likelihood: fit a prior or take a saved one, and tabulate the posteriors."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import msgspec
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
from jaxbayes.saving.fields import parse, plain, require
from jaxbayes.saving.fits import fit_document, read_fit
from jaxbayes.tables.estimators import covariates, decisions
from jaxbayes.tables.estimators.description import describe
from jaxbayes.tables.estimators.groups import padded, pool
from jaxbayes.tables.estimators.meta_report import influence_columns
from jaxbayes.tables.estimators.result import (
    Analysis,
    Estimates,
    Scored,
    Scorer,
    on_uncertainty,
    require_information,
    summaries,
    tabulate,
)
from jaxbayes.tables.estimators.shape import fit_shape
from jaxbayes.tables.input.columns import Columns
from jaxbayes.tables.models import priors
from jaxbayes.tables.models.catalogue import model_of
from jaxbayes.tables.models.pooling import Groups
from jaxbayes.tables.models.predictive import NOISE
from jaxbayes.tables.options.schema import LEARNED, Settings
from jaxbayes.tables.roles.fitted_rows import COUNTED
lazy from jaxbayes.decisions import population_mean


def _in_float64[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Rows that are spread over devices would otherwise fall to float32."""
    return jax.enable_x64(True)(function)


def _placed(data: likelihoods.Likelihood) -> likelihoods.Likelihood:
    """The data, padded and spread over the devices."""
    return spread(padded(data, jax.local_device_count()))


@_in_float64
def analyse(columns: Columns, settings: Settings) -> Analysis:
    """Each group's posterior under a prior fitted to all of them."""
    model, counts = model_of(settings), covariates.frequencies(columns)
    groups = pool(columns, settings)
    data = _placed(groups.data)
    length = data.batch_shape[0]
    known = covariates.of_groups(columns, settings, groups, length)
    options = {"covariates": known, "trend": settings.trend, "spread": settings.spread}
    asked = settings
    if model.shape and settings.shape is None:
        by_ml = settings.replace(method="ml", hyperprior=None, hyperprior_scale=None)
        shape, notes = fit_shape(
            model,
            columns,
            groups,
            lambda data: fit_prior(_placed(data), pad(counts, length, 0), by_ml, **options),
            settings.method,
        )
        settings = settings.replace(shape=shape)
        groups = pool(columns, settings)._replace(notes=tuple(notes))
        data = _placed(groups.data)
    fit_noise = model.has_noise_scale and settings.noise_scale is None
    if fit_noise and settings.prior in LEARNED:  # which take the noise as known
        data, fit_noise = with_fitted_noise(data), False
    fitted = fit_prior(data, pad(counts, length, 0), settings, **options, fit_noise=fit_noise)
    require_information(fitted.status)
    if model.has_noise_scale:
        used: Any = fitted.data if fit_noise else data
        scale = np.ravel(used.noise.scale)[0]
        groups = groups._replace(data=groups.data.with_noise_scale(scale))
        settings = settings.replace(noise_scale=float(scale))
    posterior = fitted.posterior()
    cells = fitted_summaries(fitted, posterior, settings) | _ranks(posterior, groups, columns, settings)
    if settings.influence:
        cells |= influence_columns(fitted, settings)
    scored = score(groups, {name: np.asarray(values) for name, values in cells.items()}, counts, settings)
    size = groups.data.batch_shape + groups.data.event_shape
    totals = decisions.totals(
        lambda weights: jax.device_get(posterior).total(pad(weights, length, 0)),
        scored.table,
        size,
        columns,
        settings,
        model.unit(settings.shape),
    )
    if settings.shape is not None:
        fitted = fitted.replace(noise_shape=np.float64(settings.shape))
    return conclude(scored._replace(totals=totals), jax.device_get(fitted), groups.data, asked)


def with_fitted_noise(data: likelihoods.Likelihood) -> likelihoods.Likelihood:
    """Location data with the scale of noise that suits a normal prior."""
    return fit(data, distributions.Normal, method="ml", fit_noise=True).data


def fit_prior(data: likelihoods.Likelihood, counts: Any, settings: Settings, **options: Any) -> Fit:
    """`fit`, as the settings ask."""
    prior, hyperprior = priors.prior(model_of(settings), settings), priors.hyperprior(settings)
    return fit(data, prior, method=settings.method, hyperprior=hyperprior, weights=counts, **options)


def conclude(scored: Scored, fitted: Fit, data: Any, settings: Settings) -> Analysis:
    """The analysis, for a fit to padded `data`."""
    count = data.batch_shape[0]
    prior, weights, design = map_numbers(  # covariates give each row a prior, the padding's too
        lambda x, event_ndim: x[:count] if np.ndim(x) > event_ndim else x,
        (fitted.prior, fitted.weights, fitted.design),
    )

    def document() -> dict[str, Any]:
        saved = fit_document(fitted.predictor) | {"components": None}
        if model_of(settings).has_noise_scale:
            saved["noise_scale"] = plain(np.reshape(data.noise.scale, ()))
        if data.event_shape:
            saved["components"] = scored.table[: data.event_shape[0], 1].cast(pl.String).to_list()
        return saved

    trimmed = fitted.replace(
        data=data.with_noise_correlation(fitted.noise_correlation),
        prior=prior,
        weights=weights,
        design=design,
    )
    return Analysis(
        scored, trimmed, lambda: describe(fitted, data, settings, uncertainty(settings)), document
    )


def uncertainty(settings: Settings, documents: Iterable[dict[str, Any]] = ()) -> tuple[str, str]:
    """The summary's line on what the sd and the intervals include."""
    if settings.method == "bayes":
        return on_uncertainty(settings, "include the uncertainty of the prior's parameters")
    return on_uncertainty(settings, "treat the fitted prior as known")


class _Components(msgspec.Struct):
    components: list[str] | None


def scorer(document: dict[str, Any], place: str, settings: Settings) -> Scorer:
    """Posteriors under a saved prior."""
    saved, model = read_fit(document, place), model_of(settings)
    components = parse(document, _Components, place).components
    terms = saved.basis.terms if saved.basis else ()
    event = getattr(saved.prior, "event_shape", ())
    require(
        [(name, levels is not None) for name, levels, *_ in terms]
        == [(name, name in settings.categorical) for name in settings.covariates]
        and event == (() if components is None else (len(components),))
        and len(set(components or ())) == len(components or ())
        and bool(event) == model.is_vector
        and (saved.noise_scale is not None) == model.has_noise_scale
        and (saved.noise_shape is not None) == (model.shape is not None)
        and (saved.coverage is not None) == (settings.prior in LEARNED),
        place,
        "a fit of the model that the settings describe",
    )
    noise = {"noise_scale": saved.noise_scale, "shape": saved.noise_shape}
    settings = settings.replace(**{name: float(x) for name, x in noise.items() if x is not None})

    @_in_float64
    def apply(columns: Columns) -> Scored:
        columns = covariates.with_saved_levels(columns, terms)
        groups = pool(columns, settings, components)
        data = _placed(groups.data)
        known = covariates.of_groups(columns, settings, groups, data.batch_shape[0])
        if settings.is_two_stage and COUNTED in columns.frame.columns and columns.frame[COUNTED].any():
            posterior = _counted_once(saved, data, known, columns, settings, components)
        else:
            posterior = saved.apply(data, known)
        cells = saved_summaries(saved, posterior, known, settings)
        cells |= _ranks(posterior, groups, columns, settings)
        cells = {name: np.asarray(x) for name, x in cells.items()}
        return score(groups, cells, covariates.frequencies(columns), settings)

    return apply


def _counted_once(
    saved: Predictor,
    data: likelihoods.Likelihood,
    known: Any,
    columns: Columns,
    settings: Settings,
    components: list[str] | None,
) -> Posterior:
    """The posterior of groups that pool some rows which a two-stage fit has counted already."""
    prior, model = saved.prior_for(data, known), model_of(settings)
    if columns.frame[COUNTED].all():
        return fitted_posterior(data, prior, saved.status)

    def part(rows: pl.Expr) -> likelihoods.Likelihood:
        frame = columns.frame.with_columns(
            pl.when(rows).then(role).otherwise(model.no_data) for role in model.numbers
        )
        return _placed(pool(columns._replace(frame=frame), settings, components).data)

    return partly_fitted_posterior(data, part(pl.col(COUNTED)), part(~pl.col(COUNTED)), prior, saved.status)


def saved_summaries(saved: Predictor, posterior: Posterior, known: Any, settings: Settings) -> dict[str, Any]:
    """The columns that come from new rows' posteriors, given their `known` covariates."""
    cells = _summaries(posterior, settings)
    if _has_blup(posterior.data, settings) and saved.mean_covariance is not None:
        cells["blup_se"] = saved.blup_se_of(posterior, known)
    return cells


def fitted_summaries(fitted: Fit, posterior: Posterior, settings: Settings) -> dict[str, Any]:
    """The columns that come from the posterior of the fitted rows."""
    cells = _summaries(posterior, settings)
    return cells | {"blup_se": fitted.blup_se} if _has_blup(fitted.data, settings) else cells


def score(groups: Groups, cells: dict[str, Any], counts: np.ndarray | None, settings: Settings) -> Scored:
    """The groups' own columns, and those from their posteriors."""
    cells = dict.fromkeys(Estimates._fields) | cells | {"raw": groups.raw, "weight": groups.weight}
    if counts is not None:
        cells["frequency"] = counts
    if settings.per_row and (noise := settings.shape or settings.noise_scale):
        cells[NOISE] = np.array([noise])
    table = tabulate(groups.labels, groups.data.batch_shape + groups.data.event_shape, cells)
    return Scored(table, groups.missing_rows, groups.notes)


def _summaries(posterior: Posterior, settings: Settings) -> dict[str, Any]:
    model = model_of(settings)
    unit = model.unit(settings.shape)
    per_group = (slice(None), *[None] * len(posterior.event_shape))
    credibility, prior_mean = posterior.linear_form()
    cells = summaries(posterior, settings.level, decisions.threshold(settings, unit)) | {
        "prior_mean": prior_mean,
        "credibility": credibility[per_group] if credibility.ndim == 1 else credibility.diagonal(0, 1, 2),
        "status": posterior.status[per_group],
    }
    if unit != 1:
        for name in ("prior_mean", "posterior_mean", "posterior_sd", "lower", "upper"):
            cells[name] = unit * cells[name]
    reference = decisions.reference(settings, lambda: population_mean(posterior.prior), unit)
    if model.has_error_rates(settings):
        log_lfdr, log_lfsr = posterior.log_error_rates(0.0 if settings.hits is None else reference)
        cells |= {"lfdr": xp.exp(log_lfdr), "lfsr": xp.exp(log_lfsr), "log_lfsr": log_lfsr}
    if isinstance(posterior.data, likelihoods.Variance):
        updated: Any = posterior.moderated
        cells |= {"moderated_variance": updated.centre, "moderated_df": updated.df}
    return cells | decisions.of_rows(posterior, reference, settings, unit)


def _ranks(posterior: Posterior, groups: Groups, columns: Columns, settings: Settings) -> dict[str, Any]:
    """The columns of ranks, among the groups without the padding."""
    return decisions.of_ranks(
        lambda: jax.device_get(posterior)[: groups.data.batch_shape[0]].ranks, columns, settings
    )


def _has_blup(data: likelihoods.Likelihood, settings: Settings) -> bool:
    plug_in = settings.prior == "normal" and settings.method != "bayes"
    return plug_in and not isinstance(data, likelihoods.Location)
