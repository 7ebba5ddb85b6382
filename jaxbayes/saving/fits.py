"""What `fit` learned, without its rows: to a document, and back to something that can be applied."""

import dataclasses
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from jaxbayes import distributions, likelihoods
from jaxbayes.distributions import Distribution
from jaxbayes.inference.bayes.line_predictive import LinePredictive, SpreadLinePredictive
from jaxbayes.inference.bayes.predictive import GridPredictive, NoisyPredictive, Predictive
from jaxbayes.inference.bayes.vector_predictive import DirichletPredictive, NormalPredictive, VectorPredictive
from jaxbayes.inference.learned.extrapolation import Coverage
from jaxbayes.inference.marginal.covariates import Basis, Term, column_names
from jaxbayes.inference.predictor import Line, Predictor, SpreadLine
from jaxbayes.saving.fields import (
    LARGEST,
    Document,
    FieldError,
    Finite,
    Matrix,
    NonNegative,
    Positive,
    array,
    covariances,
    header,
    inside,
    one_of,
    parse,
    plain,
    read_status,
    require,
)
from jaxbayes.saving.priors import prior_document, read_prior

_LINKS = {
    "identity": likelihoods.Normal,
    "log": likelihoods.Poisson,
    "logit": likelihoods.Binomial,
    "log-centre": likelihoods.Variance,
    "log-centre-odds": likelihoods.NegativeBinomial,
}
_VECTORS: dict[str, type[VectorPredictive]] = {
    "two-stage-dirichlet": DirichletPredictive,
    "two-stage-multivariate-normal": NormalPredictive,
}
type _Word = Annotated[int, Meta(ge=0, le=2**32 - 1)]


def fit_document(fit: Predictor) -> Document:
    """The fields of a predictor. Coefficients are those of the covariates less their centres."""
    document = header(fit.method, fit.status) | dict.fromkeys(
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
    if fit.noise_shape is not None:
        document["noise_shape"] = plain(fit.noise_shape)
    if fit.noise_correlation is not None:
        document["noise_correlation"] = plain(fit.noise_correlation)
    if fit.testing_prior is not None:
        document["testing_weights"] = plain(fit.testing_prior.weights)
    return document | {"prior": _prior_document(fit.prior, turn), "noise_scale": plain(fit.noise_scale)}


def _prior_document(prior: Distribution | Line, turn: np.ndarray) -> Document:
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


def _line_document(family: str, line: Line | LinePredictive, turn: np.ndarray) -> Document:
    link = next(link for link, model in _LINKS.items() if line.model.form is model.form)
    names = "coefficients", *["spread_coefficients"] * isinstance(line, SpreadLine | SpreadLinePredictive)
    return {"family": family, "link": link} | {x: plain(np.asarray(getattr(line, x)) @ turn.T) for x in names}


class _Term(Struct):
    name: str
    levels: tuple[str, ...] | None
    knots: tuple[Finite, ...] | None = None

    def read(self, place: str) -> Term:
        levels, knots = self.levels, self.knots
        if levels is not None:
            require(0 < len(levels) == len(set(levels)), f"{place}.levels", "a list of distinct labels")
        if knots is not None:
            is_valid = not levels and len(knots) >= 3 and np.diff(knots).min() > 0
            require(is_valid, f"{place}.knots", "three or more rising numbers, of a covariate without levels")
        return Term(self.name, levels, knots or ())


class _Covariates(Struct):
    terms: list[_Term]
    centre: list[Finite]

    def read(self) -> Basis:
        terms = tuple(term.read(f"covariates.terms[{i}]") for i, term in enumerate(self.terms))
        centre = array("covariates.centre", self.centre, (len(column_names(terms)),))
        return Basis.unchecked(centre=centre, rotation=np.eye(len(centre)), terms=terms)


class _Coverage(Struct):
    rows: NonNegative
    span: list[Finite | list[Finite]]

    def read(self, event: tuple[int, ...]) -> Coverage:
        span = array("coverage.span", self.span, (*event, 2))
        require(np.all(span[..., 0] <= span[..., 1]), "coverage.span", "in rising order")
        return Coverage(array("coverage.rows", self.rows), span)


class _Line(Struct):
    link: str
    coefficients: list[Finite]
    squared_spread: NonNegative
    spread_coefficients: list[Finite] | None = None

    def read(self, size: int) -> Line:
        coefficients = array("coefficients", self.coefficients, (size,))
        spread, model = (
            array("squared_spread", self.squared_spread),
            _LINKS[one_of("link", self.link, _LINKS)],
        )
        if (slopes := self.spread_coefficients) is None:
            return Line(coefficients, spread, model)
        return SpreadLine(coefficients, spread, model, array("spread_coefficients", slopes, (size,)))


class _Nodes(Struct):
    """The hyperposterior of a two-stage prior."""

    weights: list[NonNegative]
    finite_variance: bool

    def build[T: Predictive](self, kind: type[T], **fields: object) -> T:
        weights = array("weights", self.weights)
        require(abs(weights.sum() - 1) <= 1e-3, "weights", "probabilities that sum to one")
        excess = np.float64(0 if self.finite_variance else np.inf)
        return kind.unchecked(weights=weights, excess_variance=excess, **fields)

    def arrays(self, *names: str, shape: tuple[int, ...] = ()) -> Document:
        """Fields with a value of this shape for each node. A matrix is a covariance."""
        read = covariances if len(shape) == 2 else array
        return {name: read(name, getattr(self, name), (len(self.weights), *shape)) for name in names}


class _Grid(_Nodes):
    components: Document
    noise_factors: list[Annotated[float, Meta(ge=1e-30, le=LARGEST)]] | None = None

    def read(self, size: int) -> GridPredictive:
        parts = distributions.Mixture(
            array("weights", self.weights), read_prior(self.components, "components")
        )
        if self.noise_factors is None:
            return self.build(GridPredictive, components=parts.components)
        return self.build(NoisyPredictive, components=parts.components, **self.arrays("noise_factors"))


class _Lines(_Nodes):
    link: str
    coefficients: Matrix
    covariances: list[Matrix]
    squared_spreads: list[NonNegative]
    spread_coefficients: Matrix | None = None

    def read(self, size: int) -> LinePredictive:
        slopes = [] if self.spread_coefficients is None else ["spread_coefficients"]
        return self.build(
            SpreadLinePredictive if slopes else LinePredictive,
            design=np.ones(size),
            model=_LINKS[one_of("link", self.link, _LINKS)],
            **self.arrays("coefficients", *slopes, shape=(size,)),
            **self.arrays("covariances", shape=(size, size)),
            **self.arrays("squared_spreads"),
        )


class _Dirichlets(_Nodes):
    means: list[list[Positive]]
    mean_errors: list[NonNegative]
    dispersions: list[NonNegative]

    def read(self, size: int) -> DirichletPredictive:
        fields = self.arrays("means", shape=array("means", self.means).shape[1:])
        require(abs(fields["means"].sum(axis=1) - 1).max() <= 1e-5, "means", "shares that sum to one")
        return self.build(DirichletPredictive, **fields, **self.arrays("mean_errors", "dispersions"))


class _Normals(_Nodes):
    means: Matrix
    covariances: list[Matrix]
    mean_errors: list[Matrix]
    shape_errors: list[Matrix]
    distances: list[NonNegative]

    def read(self, size: int) -> NormalPredictive:
        event = array("means", self.means).shape[1:]
        fields = self.arrays("means", shape=event) | self.arrays("distances")
        matrices = self.arrays("covariances", "mean_errors", "shape_errors", shape=event * 2)
        return self.build(NormalPredictive, **fields, **matrices)


_PRIORS: dict[str, type[_Line | _Grid | _Lines | _Dirichlets | _Normals]] = {
    "line": _Line,
    "two-stage": _Grid,
    "two-stage-line": _Lines,
    "two-stage-dirichlet": _Dirichlets,
    "two-stage-multivariate-normal": _Normals,
}


class _Fit(Struct):
    """A field with a default may be absent."""

    method: str
    status: str
    prior: Document
    covariates: _Covariates | None
    mean_covariance: Matrix | None
    noise_scale: Positive | None
    coverage: _Coverage | None
    conservative: bool | None = None
    noise_shape: Positive | None = None
    noise_correlation: Matrix | None = None
    testing_weights: list[NonNegative] | None = None
    digest: tuple[_Word, _Word] | None = None

    def read(self) -> Predictor:
        basis = self.covariates.read() if self.covariates else None
        size = len(basis.centre) + 1 if basis else 1
        prior = self._prior(size)
        fits_basis = isinstance(prior, LinePredictive) or isinstance(prior, Line) == (basis is not None)
        require(fits_basis, "prior", "a line if there are covariates, and only then")
        require(not prior.batch_shape, "prior", "one distribution")
        event = () if isinstance(prior, Line) else prior.event_shape
        fields: dict[str, object] = {
            "noise_scale": self.noise_scale and np.float64(self.noise_scale),
            "noise_shape": self.noise_shape and np.float64(self.noise_shape),
            "conservative": np.ones(()) if self.conservative else None,
            "digest": self.digest and np.array(self.digest, np.uint32),
        }
        if (matrix := self.noise_correlation) is not None:
            require(event, "noise_correlation", "null, unless the prior is of vectors")
            fields["noise_correlation"] = covariances("noise_correlation", matrix, event * 2)
            require(np.allclose(np.diag(matrix), 1), "noise_correlation", "a correlation matrix")
        if (matrix := self.mean_covariance) is not None:
            fields["mean_covariance"] = covariances("mean_covariance", matrix, (event or (size,)) * 2)
        if self.coverage is not None:
            if type(prior) is not distributions.Mixture:
                raise FieldError("coverage must be null, unless the prior is a mixture")
            fields["coverage"] = self.coverage.read(event)
            if self.testing_weights is not None:
                weights = array("testing_weights", self.testing_weights, (prior.size,))
                require(weights.any(), "testing_weights", "weights that are not all 0")
                fields["testing_prior"] = prior.replace(weights=weights)
        line, status = basis and prior, read_status(self.status, "status")
        return Predictor.of(prior=prior, status=status, method=self.method, basis=basis, line=line, **fields)

    def _prior(self, size: int) -> Distribution | Line:
        if (kind := _PRIORS.get(str(self.prior.get("family")))) is None:
            return read_prior(self.prior, "prior")
        saved = parse(self.prior, kind, "prior")
        with inside("prior"):
            return saved.read(size)


def read_fit(document: object, place: str) -> Predictor:
    """The inverse of `fit_document`."""
    saved = parse(document, _Fit, place)
    with inside(place):
        return saved.read()
