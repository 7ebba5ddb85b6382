"""What the summary says about a credibility fit."""

from collections.abc import Iterable
from typing import Any

from jaxbayes.core.status import Status
from jaxbayes.credibility import CredibilityFit, RegressionFit
from jaxbayes.tables.estimators.result import Description, on_uncertainty
from jaxbayes.tables.input.columns import Columns
from jaxbayes.tables.options.schema import Settings
from jaxbayes.tables.wording import counted, numbers

_METHODS = {
    "unbiased": "unbiased moments",
    "ohlsson": "Ohlsson's pooled moments",
    "iterative": "the iterative pseudo-estimator",
}


def describe_hierarchy(fit: CredibilityFit, columns: Columns, groups: int, settings: Settings) -> Description:
    """The collective mean, and each level's variance."""
    names, mean = [*settings.nest, columns.names["group"]], numbers(fit.collective_mean)
    if fit.tariff is None:
        lines = [("Collective mean", f"{mean} (root MSE {numbers(fit.collective_mse**0.5)})")]
    else:
        lines = [("Tariff", f"taken as known; its weighted mean is {mean}")]
    for name, variance, untruncated in zip(names, fit.variances, fit.untruncated, strict=True):
        remark = "" if variance == untruncated else f" (before truncation {numbers(untruncated)})"
        lines.append(("Between", f"{name}: variance {numbers(variance)}{remark}"))
    flat = " and ".join(name for name, variance in zip(names, fit.variances, strict=True) if variance == 0)
    kind = "hierarchical" if settings.nest else "Bühlmann-Straub"
    return _describe(fit, columns, settings, f"({kind}), {counted(groups, 'group')}", lines)._replace(
        at_boundary=f"Noise explains all the differences by {flat}, so that level gets no credibility."
    )


def describe_regression(fit: RegressionFit, columns: Columns, groups: int, settings: Settings) -> Description:
    """The collective line, and the covariance around it."""
    place = f"barycentre {numbers(fit.barycentre)}" if settings.intercept == "barycentre" else "origin"
    lines = [
        ("Terms", f"intercept at the {place}, {', '.join(settings.covariates)}"),
        ("Collective mean", numbers(fit.collective_mean)),
        ("Between", f"covariance {numbers(fit.between)}"),
        ("", f"before truncation {numbers(fit.untruncated)}"),
    ]
    if settings.at:
        lines.append(("Prediction", "at " + ", ".join(f"{name} = {x}" for name, x in settings.at.items())))
    title = f"(Hachemeister regression), {counted(groups, 'group')}"
    return _describe(fit, columns, settings, title, lines)._replace(
        at_boundary="The covariance is singular: in some direction, noise explains how the lines differ.",
        not_converged="The iteration found no limit, so the numbers are those of --method unbiased.",
        left_out="have too few distinct rows for a line of their own, so add nothing to the covariance",
    )


def uncertainty(settings: Settings, documents: Iterable[dict[str, Any]] = ()) -> tuple[str, str]:
    """What the sd and the intervals include. A saved fit may lack the adjustment for the variances."""
    variances = (
        "and of the variances" if all("adjusted" in x for x in documents) else "but not of the variances"
    )
    return on_uncertainty(settings, f"include the error of the prior mean {variances}")


def _describe(
    fit: CredibilityFit | RegressionFit,
    columns: Columns,
    settings: Settings,
    title: str,
    own: list[tuple[str, str]],
) -> Description:
    lines = [
        ("Model", f"credibility {title}"),
        ("Fitted by", _METHODS[settings.method]),
        *own,
        ("Within", f"variance {numbers(fit.within)} at weight 1"),
        ("Status", Status(int(fit.status)).words),
        uncertainty(settings),
    ]
    notes = []
    if "weight" not in columns.frame.columns:
        notes.append(
            "There is no weight column, so all rows count equally; name one with --column weight=NAME."
        )
    elif weightless := (columns.frame["weight"] == 0).sum():
        notes.append(f"{weightless:,} of the input's rows had weight 0.")
    return Description(lines, int(fit.status), notes)
