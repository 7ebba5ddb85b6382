"""What `fit` learned, without its rows: to a document, and back to something that can be applied."""

import dataclasses
from typing import Any

import numpy as np

from jaxbayes import distributions, likelihoods
from jaxbayes.inference.bayes.line_predictive import LinePredictive, SpreadLinePredictive
from jaxbayes.inference.bayes.predictive import GridPredictive, NoisyPredictive
from jaxbayes.inference.bayes.vector_predictive import DirichletPredictive, NormalPredictive, VectorPredictive
from jaxbayes.inference.learned.extrapolation import Coverage
from jaxbayes.inference.marginal.covariates import Basis, Term, column_names
from jaxbayes.inference.predictor import Line, Predictor, SpreadLine
from jaxbayes.saving.fields import Fields, header, plain
from jaxbayes.saving.priors import prior_document, read_prior

_LINKS = {
    "identity": likelihoods.Normal,
    "log": likelihoods.Poisson,
    "logit": likelihoods.Binomial,
    "log-centre": likelihoods.Variance,
}
_VECTORS: dict[str, type[VectorPredictive]] = {
    "two-stage-dirichlet": DirichletPredictive,
    "two-stage-multivariate-normal": NormalPredictive,
}
_SLACK = 0.05
"""How far a correlation may be off. A regression in float32 may invert its information to only two digits."""


def fit_document(fit: Predictor) -> dict[str, Any]:
    """The fields of a predictor. Coefficients are those of the covariates less their centres."""
    document = header(fit) | dict.fromkeys(
        ("prior", "covariates", "mean_covariance", "noise_scale", "coverage")
    )
    turn = np.eye(1 if fit.mean_covariance is None else len(fit.mean_covariance))
    if fit.basis is not None:
        turn = np.eye(len(fit.basis.centre) + 1)
        turn[1:, 1:] = fit.basis.rotation
        terms = [
            {"name": name, "levels": levels and list(levels)} | ({"knots": list(knots)} if knots else {})
            for name, levels, knots, _ in fit.basis.terms
        ]
        document["covariates"] = {"terms": terms, "centre": plain(fit.basis.centre)}
    elif np.prod(fit.prior.batch_shape) > 1:
        raise ValueError("this prior differs from row to row, so it cannot be saved for other rows")
    if fit.mean_covariance is not None:
        document["mean_covariance"] = plain(turn @ np.asarray(fit.mean_covariance) @ turn.T)
    if fit.coverage is not None:
        span = np.nan_to_num(np.asarray(fit.coverage.span, float))  # an unseen outcome spans the whole line
        document["coverage"] = {"rows": plain(fit.coverage.rows), "span": plain(span)}
        document["conservative"] = bool(fit.conservative)
    if fit.noise_correlation is not None:
        document["noise_correlation"] = plain(fit.noise_correlation)
    if fit.testing_prior is not None:
        document["testing_weights"] = plain(fit.testing_prior.weights)
    return document | {"prior": _prior_document(fit.prior, turn), "noise_scale": plain(fit.noise_scale)}


def _prior_document(prior: Any, turn: np.ndarray) -> dict[str, Any]:
    if isinstance(prior, Line):
        return _line_document("line", prior, turn) | {"squared_spread": plain(prior.squared_spread)}
    if isinstance(prior, LinePredictive):
        nodes = prior.for_rows(prior.design)
        document = _line_document("two-stage-line", nodes, turn) | {
            "weights": plain(nodes.weights),
            "covariances": plain(turn @ np.asarray(nodes.covariances) @ turn.T),
            "squared_spreads": plain(nodes.squared_spreads),
        }
    elif isinstance(prior, VectorPredictive):
        family = next(name for name, kind in _VECTORS.items() if isinstance(prior, kind))
        fields = (field.name for field in dataclasses.fields(prior) if field.name != "excess_variance")
        document = {"family": family} | {name: plain(getattr(prior, name)) for name in fields}
    elif isinstance(prior, GridPredictive):
        if isinstance(prior.components, distributions.Conjugate):  # it would lose its family
            prior = prior.replace(components=prior.components._member())
        document = prior_document(prior) | {"family": "two-stage"}
        if isinstance(prior, NoisyPredictive):
            document["noise_factors"] = plain(prior.noise_factors)
    else:
        return prior_document(prior)
    return document | {"finite_variance": bool(prior.excess_variance == 0)}


def _line_document(family: str, line: Line | LinePredictive, turn: np.ndarray) -> dict[str, Any]:
    link = next(link for link, model in _LINKS.items() if line.model.form is model.form)
    names = "coefficients", *["spread_coefficients"] * isinstance(line, SpreadLine | SpreadLinePredictive)
    return {"family": family, "link": link} | {x: plain(np.asarray(getattr(line, x)) @ turn.T) for x in names}


def read_fit(document: Fields) -> Predictor:
    """The inverse of `fit_document`."""
    covariates = document.optional("covariates")
    basis = _read_basis(covariates) if covariates else None
    size = len(basis.centre) + 1 if basis else 1
    prior = _read_prior(document.field("prior"), size)
    if not isinstance(prior, LinePredictive) and isinstance(prior, Line) != (basis is not None):
        raise document.field("prior").complain("a line if there are covariates, and only then")
    if prior.batch_shape:
        raise document.field("prior").complain("one distribution")
    event = getattr(prior, "event_shape", ())
    fields: dict[str, Any] = {"basis": basis, "line": basis and prior}
    digest, conservative = document.if_present("digest"), document.if_present("conservative")
    fields["digest"] = digest and digest.numbers((2,), 0, 2**32 - 1).astype(np.uint32)
    fields["conservative"] = np.ones(()) if conservative and conservative.of_type(bool) else None
    if found := document.optional("noise_scale"):
        fields["noise_scale"] = found.numbers((), 0)
        if not fields["noise_scale"]:
            raise found.complain("positive")
    if found := document.if_present("noise_correlation"):
        fields["noise_correlation"] = correlation = found.covariances(event * 2, _SLACK)
        if not event or not np.allclose(np.diag(correlation), 1):
            raise found.complain("a correlation matrix for the prior's outcomes")
    if found := document.optional("mean_covariance"):
        fields["mean_covariance"] = found.covariances((event or (size,)) * 2, _SLACK)
    if found := document.optional("coverage"):
        if type(prior) is not distributions.Mixture:
            raise found.complain("null, unless the prior is a mixture")
        span = found.field("span").numbers((*event, 2))
        if np.any(span[..., 0] > span[..., 1]):
            raise found.field("span").complain("in rising order")
        fields["coverage"] = Coverage(found.field("rows").numbers((), 0), span)
        if found := document.if_present("testing_weights"):
            weights = found.numbers((prior.size,), 0)
            if not weights.any():
                raise found.complain("weights that are not all 0")
            fields["testing_prior"] = prior.replace(weights=weights)
    fields |= {
        "prior": prior,
        "status": document.field("status").status(),
        "method": document.field("method").of_type(str),
    }
    return Predictor.of(**fields)


def _read_basis(document: Fields) -> Basis:
    terms = tuple(map(_read_term, document.field("terms").entries()))
    count = len(column_names(terms))
    return Basis.unchecked(
        centre=document.field("centre").numbers((count,)), rotation=np.eye(count), terms=terms
    )


def _read_term(document: Fields) -> Term:
    levels, knots = document.optional("levels"), document.if_present("knots")
    places = knots.numbers((len(knots.entries()),)) if knots else np.zeros(0)
    if knots and (levels or len(places) < 3 or np.diff(places).min() <= 0):
        raise knots.complain("three or more rising numbers, of a covariate without levels")
    return Term(
        document.field("name").of_type(str), levels and tuple(levels.labels()), tuple(places.tolist())
    )


def _read_prior(document: Fields, size: int) -> Any:
    family = document.field("family").value
    if family not in ("line", "two-stage", "two-stage-line", *_VECTORS):
        return read_prior(document)
    slopes = document.if_present("spread_coefficients")
    if family == "line":
        coefficients = document.field("coefficients").numbers((size,))
        line = coefficients, document.field("squared_spread").numbers((), 0), _read_model(document)
        return SpreadLine(*line, slopes.numbers((size,))) if slopes else Line(*line)
    weights = document.field("weights").numbers((len(document.field("weights").entries()),), 0)
    if abs(weights.sum() - 1) > 1e-3:
        raise document.field("weights").complain("probabilities that sum to one")
    excess = np.float64(0 if document.field("finite_variance").of_type(bool) else np.inf)
    if family in _VECTORS:
        return _read_nodes(document, len(weights)).replace(weights=weights, excess_variance=excess)
    if family == "two-stage":
        mixture = distributions.Mixture(weights, read_prior(document.field("components")))
        fields = {"weights": weights, "components": mixture.components, "excess_variance": excess}
        if factors := document.if_present("noise_factors"):
            return NoisyPredictive.unchecked(**fields, noise_factors=factors.numbers(weights.shape, 1e-30))
        return GridPredictive.unchecked(**fields)
    return (SpreadLinePredictive if slopes else LinePredictive).unchecked(
        **{"spread_coefficients": slopes.numbers((len(weights), size))} if slopes else {},
        weights=weights,
        design=np.ones(size),
        coefficients=document.field("coefficients").numbers((len(weights), size)),
        covariances=document.field("covariances").covariances((len(weights), size, size), _SLACK),
        squared_spreads=document.field("squared_spreads").numbers(weights.shape, 0),
        model=_read_model(document),
        excess_variance=excess,
    )


def _read_nodes(document: Fields, count: int) -> VectorPredictive:
    """All but the weights."""
    field = document.field
    size = len(next(iter(field("means").entries()), field("means")).entries())
    means = field("means").numbers((count, size))
    fields: dict[str, Any] = {"weights": None, "excess_variance": None, "means": means}
    if (kind := _VECTORS[field("family").value]) is DirichletPredictive:
        if np.any(means <= 0) or np.any(abs(means.sum(axis=1) - 1) > 1e-5):
            raise field("means").complain("positive shares that sum to one")
        fields |= {name: field(name).numbers((count,), 0) for name in ("mean_errors", "dispersions")}
    else:
        for name in ("covariances", "mean_errors", "shape_errors"):
            fields[name] = field(name).covariances((count, size, size), _SLACK)
        fields["distances"] = field("distances").numbers((count,), 0)
    return kind.unchecked(**fields)


def _read_model(document: Fields) -> Any:
    return _LINKS[document.field("link").one_of(_LINKS)]
