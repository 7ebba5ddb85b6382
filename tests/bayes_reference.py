"""Two-stage posteriors by brute force, on even grids in NumPy and SciPy."""

import numpy as np
from scipy import special, stats


def log_strawderman(log_odds, events=1e200):
    """That of the lesser of two log odds, whose Zs are Beta(1, ¼) and Beta(1, ¾), the second shifted."""
    first, second = stats.genlogistic(0.25), stats.genlogistic(0.75, -np.log1p(events))
    pairs = (first, second), (second, first)
    return np.logaddexp(*(a.logpdf(-log_odds) + b.logcdf(-log_odds) for a, b in pairs))


def normal(y, se, log_hyperprior=None, design=None, t=None, repeats=1):
    """Evidence, means, sds and a cdf. The hyperprior is a log density of log τ²."""
    typical = 2 * np.log(np.average(se, weights=repeats * np.ones_like(se)))
    t = np.linspace(-60, 60, 6001) + typical if t is None else t
    log_prior = log_strawderman(t - typical) if log_hyperprior is None else log_hyperprior(t)
    x = np.ones((len(y), 1)) if design is None else design
    precision = 1 / (np.exp(t)[:, None] + se**2)
    covariance = np.linalg.inv(np.einsum("ti,ia,ib->tab", repeats * precision, x, x))
    fitted = np.einsum("tab,tb->ta", covariance, (repeats * precision * y) @ x) @ x.T
    logs = (repeats * stats.norm.logpdf(y, fitted, precision**-0.5)).sum(axis=1) + log_prior
    logs += np.linalg.slogdet(2 * np.pi * covariance)[1] / 2
    shrinkage, weights = se**2 * precision, special.softmax(logs)
    means = y + shrinkage * (fitted - y)
    variances = np.exp(t)[:, None] * shrinkage + shrinkage**2 * np.einsum("ia,tab,ib->ti", x, covariance, x)
    mean = weights @ means
    sd = np.sqrt(weights @ (variances + (means - mean) ** 2))
    evidence = special.logsumexp(logs) + np.log(t[1] - t[0])
    return evidence, mean, sd, lambda at: weights @ stats.norm.cdf(at, means, np.sqrt(variances))


def counts(model, events, size, line=(-40, 12), t=(-22, 30), nodes=301, repeats=1, later=(0, 0)):
    """The same for counts under the default hyperprior, over link(mean) and log dispersion.

    The last Poisson group gains a `later` count and exposure, which do not move the hyperprior.
    """
    line, t = np.linspace(*line, nodes), np.linspace(*t, nodes)
    cell = (line[1] - line[0]) * (t[1] - t[0])
    line, t = (x.ravel()[:, None] for x in np.meshgrid(line, t))
    typical = np.average(size**-0.5, weights=repeats * np.ones_like(size)) ** -2
    weight = typical * np.exp(-t)
    variance = np.exp(line) if model == "poisson" else special.expit(line) * special.expit(-line)
    total = np.sum(repeats * size)
    pooled = np.sum(repeats * events) / total
    expected = typical * pooled * (1 if model == "poisson" else 1 - pooled)
    logs = log_strawderman(np.log(np.hypot(typical, 0.1 / variance) / weight), expected)[:, 0]
    if model == "poisson":
        mean, largest = np.exp(line), 2 * np.max((events + 1) / size)
        logs += (stats.gamma.logpdf(mean, 0.5, scale=2 * largest) + line)[:, 0]
        a, b = mean * weight, weight
        events, size = (
            np.append(x[:-1], x[-1] + more) for x, more in zip((events, size), later, strict=True)
        )
        rows = (
            _rising(a, events)
            - special.gammaln(events + 1)
            - a * np.log1p(size / b)
            - events * np.log1p(b / size)
        )
        posterior = stats.gamma(a + events, scale=1 / (b + size))
    else:
        logs -= np.log(2 * np.pi * np.cosh(line[:, 0] / 2))
        a, b = special.expit(line) * weight, special.expit(-line) * weight
        rows = np.log(special.binom(size, events)) + _rising(a, events) + _rising(b, size - events)
        rows -= _rising(weight, size)
        posterior = stats.beta(a + events, b + (size - events))
    logs += (repeats * rows).sum(axis=1)
    weights, means = special.softmax(logs), posterior.mean()
    mean = weights @ means
    sd = np.sqrt(weights @ (posterior.var() + (means - mean) ** 2))
    return special.logsumexp(logs) + np.log(cell), mean, sd, lambda at: weights @ posterior.cdf(at)


def _rising(a, n):
    """log Γ(a + n) / Γ(a), through the beta function, which keeps its digits at large a."""
    return np.where(n > 0, special.gammaln(np.maximum(n, 1)) - special.betaln(a, np.maximum(n, 1)), 0)
