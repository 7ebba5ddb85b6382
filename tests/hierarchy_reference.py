"""Two-stage posteriors under location-scale priors, by brute force on grids, in NumPy and SciPy."""

import itertools

import numpy as np
from scipy import special, stats


def log_strawderman(scale, error):
    """The density of log scale², under which Z = scale² / (scale² + error²) is Beta(1, ¼)."""
    z = scale**2 / (scale**2 + error**2)
    return stats.beta.logpdf(z, 1, 0.25) + np.log(z * (1 - z))


def summaries(edges, log_likelihood, prior_cdf, log_hyperprior, axes):
    """Each row's mean, sd and 95% interval, and the log evidence up to the axes' spacing.

    θ is cut into cells at the `edges`. At each node of the `axes`, `log_likelihood(θ, *node)` has a row for
    each group, and `prior_cdf(edges, *node)` gives the cells their masses.
    """
    theta, logs, posteriors = (edges[1:] + edges[:-1]) / 2, [], []
    for node in itertools.product(*axes):
        joint = np.exp(log_likelihood(theta, *node)) * np.diff(prior_cdf(edges, *node)) + 1e-300
        logs.append(np.log(joint.sum(axis=1)).sum() + log_hyperprior(*node))
        posteriors.append((joint / joint.sum(axis=1, keepdims=True)).astype(np.float32))
    masses = np.tensordot(special.softmax(logs).astype(np.float32), posteriors, 1).astype(float)
    mean = masses @ theta
    ends = [[np.interp(p, np.cumsum(row), edges[1:]) for row in masses] for p in (0.025, 0.975)]
    return mean, np.sqrt(masses @ theta**2 - mean**2), *np.array(ends), special.logsumexp(logs)


def student_prior(estimate, se, nodes=(7, 41, 21)):
    """Normal estimates under a Student t prior with its three parameters unknown."""
    axes = np.linspace(0, 4.8, nodes[0]), np.linspace(-4, 4, nodes[1]), np.linspace(-4, 2.5, nodes[2])
    edges = np.linspace(-12, 12, 801)
    rows = stats.norm.logpdf(estimate[:, None], (edges[1:] + edges[:-1]) / 2, se[:, None])
    return summaries(
        edges,
        lambda *_: rows,
        lambda x, df, loc, scale: special.stdtr(np.exp(df), (x - loc) / np.exp(scale)),
        lambda df, _, scale: 2 * df - 0.1 * np.exp(df) + log_strawderman(np.exp(scale), se.mean()),
        axes,
    )


def repeats(values, df, error, nodes=(11, 41, 21)):
    """Rows of values with Student t noise of unknown scale, under a normal prior.

    `error` is a row's rough standard error at a noise scale of 1.
    """
    axes = np.linspace(-1.2, 1.2, nodes[0]), np.linspace(-4, 4, nodes[1]), np.linspace(-4, 2.5, nodes[2])
    edges = np.linspace(-12, 12, 801)
    gaps = values[..., None] - (edges[1:] + edges[:-1]) / 2
    rows = {x: stats.t.logpdf(gaps, df, scale=np.exp(x)).sum(axis=1) for x in axes[0]}
    return summaries(
        edges,
        lambda _, noise, *__: rows[noise],
        lambda x, _, loc, scale: special.ndtr((x - loc) / np.exp(scale)),
        lambda noise, _, scale: log_strawderman(np.exp(scale), error * np.exp(noise)),
        axes,
    )
