"""What is public. The reference is written from this, and tests/test_reference.py checks its docstrings."""

import annotationlib
import importlib
import inspect
import pkgutil
from typing import Any

MODULES = [
    "jaxbayes",
    "jaxbayes.likelihoods",
    "jaxbayes.distributions",
    "jaxbayes.families",
    "jaxbayes.credibility",
    "jaxbayes.sklearn",
]
RETURNED = [
    "jaxbayes.tables.pipeline.shrink:Shrunk",
    "jaxbayes.tables.pipeline.saved:SavedTableFit",
    "jaxbayes.inference.bayes.fit:BayesFit",
    "jaxbayes.inference.learned.fit:LearnedFit",
    "jaxbayes.decisions:Total",
    "jaxbayes.decisions:Ranks",
    "jaxbayes.decisions:Hits",
    "jaxbayes.inference.checks.check:Check",
    "jaxbayes.inference.checks.comparison:Comparison",
    "jaxbayes.inference.meta_analysis:MetaAnalysis",
    "jaxbayes.inference.meta_analysis:Estimate",
    "jaxbayes.inference.meta_analysis:Influence",
    "jaxbayes.inference.representations.filter:Filtered",
    "jaxbayes.inference.representations.modes:Approximation",
    "jaxbayes.inference.representations.polson:Polson",
    "jaxbayes.inference.representations.scores:Masreliez",
]
"""Classes that public functions return, but that have no public name."""
_MEMBERS = {"SavedTableFit": ["apply"]}
"""For classes that have internal methods, and no `documented` to leave them out."""


def exported(module: str) -> dict[str, Any]:
    """A module's public functions, classes and constants."""
    found = importlib.import_module(module)
    return {name: x for name in found.__all__ if not inspect.ismodule(x := getattr(found, name))}


def is_result(item: Any) -> bool:
    """Whether this is a class that only the library constructs, so that its arguments are not public."""
    built_by_users = "distributions", "families", "likelihoods", "sklearn"
    return inspect.isclass(item) and item.__module__.split(".")[1] not in built_by_users


def public_base(kind: type) -> type | None:
    """The nearest base class that has a public name."""
    classes = {x for module in MODULES for x in exported(module).values() if inspect.isclass(x)}
    return next((base for base in kind.__mro__[1:] if base in classes), None)


def members(kind: type) -> list[str]:
    """The public attributes that a class adds to its public base."""
    base = public_base(kind) or object
    own = [x for x in kind.__mro__ if x.__module__.startswith("jaxbayes.") and not issubclass(base, x)]
    if getattr(kind, "documented", ""):
        return sorted({name for x in own for name in vars(x).get("documented", "").split()})
    if kind.__name__ in _MEMBERS:
        return _MEMBERS[kind.__name__]
    names = *annotationlib.get_annotations(kind, format=annotationlib.Format.STRING), *vars(kind)
    return sorted({name for name in names if not name.startswith(("_", "set_"))})


def module_page(module: str) -> str:
    """In reStructuredText. A function or class is on the first page that exports it."""
    earlier = [x for other in MODULES[: MODULES.index(module)] for x in exported(other).values()]
    entries = [
        _entry(name, item)
        for name, item in sorted(exported(module).items(), key=lambda pair: inspect.isclass(pair[1]))
        if (inspect.isroutine(item) or inspect.isclass(item)) and not any(item is x for x in earlier)
    ]
    return "\n\n".join([f"{module}\n{'=' * len(module)}", f".. automodule:: {module}", *entries])


def results_page() -> str:
    """In reStructuredText."""
    entries = [_entry(path.replace(":", "::"), pkgutil.resolve_name(path)) for path in RETURNED]
    return "\n\n".join(
        ["Other results\n=============", "Functions return these; do not import them.", *entries]
    )


def _entry(name: str, item: Any) -> str:
    if not inspect.isclass(item):
        return f".. autofunction:: {name}"
    described = f"{item.__doc__}\n".replace(",", ":")  # in its `Args` or `Attributes`
    listed = [x for x in members(item) if f" {x}:" not in described]
    lines = [f".. autoclass:: {name}"]
    if listed:
        lines += [f":members: {', '.join(listed)}", ":undoc-members:"]
    if base := public_base(item):
        lines += ["", f"It has all that :class:`~.{base.__name__}` has."]
    return "\n   ".join(lines)
