"""Best estimates, with honest uncertainty, from many noisy measurements."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxbayes import credibility, distributions, families, likelihoods
    from jaxbayes.core.status import NumericalWarning, Status
    from jaxbayes.families import ExponentialFamily
    from jaxbayes.inference.engines.choose import log_marginal, posterior
    from jaxbayes.inference.engines.posterior import Posterior
    from jaxbayes.inference.fit import fit
    from jaxbayes.inference.representations.filter import robust_filter
    from jaxbayes.inference.representations.modes import laplace_approximation
    from jaxbayes.inference.representations.polson import polson
    from jaxbayes.inference.representations.scores import influence, masreliez, score
    from jaxbayes.inference.result import Fit
    from jaxbayes.tables.plots import plot
    from jaxbayes.tables.saved import load, save
    from jaxbayes.tables.shrink import shrink

__version__ = "0.1.0"
__all__ = [
    "ExponentialFamily",
    "Fit",
    "NumericalWarning",
    "Posterior",
    "Status",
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
    "plot",
    "polson",
    "posterior",
    "robust_filter",
    "save",
    "score",
    "shrink",
]

# Names load on first use, so that `jaxbayes --help` waits for neither JAX nor Polars.
_HOMES = {
    "ExponentialFamily": "families",
    "Fit": "inference.result",
    "NumericalWarning": "core.status",
    "Posterior": "inference.engines.posterior",
    "Status": "core.status",
    "fit": "inference.fit",
    "influence": "inference.representations.scores",
    "laplace_approximation": "inference.representations.modes",
    "load": "tables.saved",
    "log_marginal": "inference.engines.choose",
    "masreliez": "inference.representations.scores",
    "plot": "tables.plots",
    "polson": "inference.representations.polson",
    "posterior": "inference.engines.choose",
    "robust_filter": "inference.representations.filter",
    "save": "tables.saved",
    "score": "inference.representations.scores",
    "shrink": "tables.shrink",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'jaxbayes' has no attribute {name!r}")
    module = importlib.import_module(f"jaxbayes.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
