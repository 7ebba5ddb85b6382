"""Best estimates, with honest uncertainty, from many noisy measurements."""

# Names load on first use, so that `jaxbayes --help` waits for neither JAX nor Polars.
lazy from jaxbayes import credibility, distributions, families, likelihoods
lazy from jaxbayes.core.status import NumericalWarning, Status
lazy from jaxbayes.families import ExponentialFamily
lazy from jaxbayes.inference.checks.check import check
lazy from jaxbayes.inference.checks.comparison import compare
lazy from jaxbayes.inference.engines.choose import log_marginal, posterior
lazy from jaxbayes.inference.engines.posterior import Posterior
lazy from jaxbayes.inference.fit import fit
lazy from jaxbayes.inference.meta_analysis import meta_analysis
lazy from jaxbayes.inference.mixed.result import MixedFit
lazy from jaxbayes.inference.representations.filter import robust_filter
lazy from jaxbayes.inference.representations.modes import laplace_approximation
lazy from jaxbayes.inference.representations.polson import polson
lazy from jaxbayes.inference.representations.scores import influence, masreliez, score
lazy from jaxbayes.inference.result import Fit
lazy from jaxbayes.tables.pipeline.saved import load, save
lazy from jaxbayes.tables.pipeline.shrink import shrink
lazy from jaxbayes.tables.plots.figure import plot

__version__ = "0.2.0"
__all__ = [
    "ExponentialFamily",
    "Fit",
    "MixedFit",
    "NumericalWarning",
    "Posterior",
    "Status",
    "check",
    "compare",
    "credibility",
    "distributions",
    "families",
    "fit",
    "influence",
    "laplace_approximation",
    "likelihoods",
    "load",
    "log_marginal",
    "masreliez",
    "meta_analysis",
    "plot",
    "polson",
    "posterior",
    "robust_filter",
    "save",
    "score",
    "shrink",
]


def __dir__() -> list[str]:
    return __all__
