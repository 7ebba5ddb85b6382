"""The two-stage posteriors of vectors by brute force, on grids over all the hyperparameters."""

import numpy as np
from scipy import special, stats


def _mixture(log_weights, means, variances):
    weights = special.softmax(log_weights)
    mean = np.tensordot(weights, means, 1)
    return weights, mean, np.sqrt(np.tensordot(weights, variances + (means - mean) ** 2, 1))


def three_categories(counts):
    """Each share's mean and sd, its cdf as a function, and the log evidence."""
    trials = counts.sum(axis=1, keepdims=True)
    axes = np.arange(-12, 12, 0.5), np.arange(-5, 5, 0.125), np.sinh(np.arange(-3.6, 2.6, 0.05))
    t, x, y = (axis.ravel() for axis in np.meshgrid(*axes))
    shares = special.softmax([0 * x, x, y], axis=0).T
    pooled = (counts.sum(axis=0) + 0.5) / (counts.sum() + 1.5)
    typical = np.hypot(np.mean(trials**-0.5) ** -2, 0.2 / (pooled @ (1 - pooled)))
    shapes = (typical * np.exp(-t)[:, None] * shares)[:, None]
    logs = stats.dirichlet_multinomial.logpmf(counts, shapes, trials[:, 0]).sum(axis=1)
    logs += (
        stats.logistic.logpdf(t) + stats.dirichlet.logpdf(shares.T, [0.5] * 3) + np.log(shares).sum(axis=1)
    )
    logs += np.log(0.5 * 0.125 * 0.05 * np.hypot(1, y))
    kept = logs > logs.max() - 12
    own = shapes[kept] + counts
    posterior = stats.beta(own, own.sum(axis=-1, keepdims=True) - own)
    weights, mean, sd = _mixture(logs[kept], *posterior.stats())
    return mean, sd, lambda value: np.tensordot(weights, posterior.cdf(value), 1), special.logsumexp(logs)


def two_outcomes(estimate, noise):
    """Each outcome's mean and sd, and its cdf as a function. The shape has the eigenvalues exp(±x)."""
    axes = np.arange(-10, 10, 0.4), np.arange(0.1, 9, 0.2), np.arange(0, np.pi, np.pi / 32)
    t, x, angle = (axis.reshape(-1, 1, 1) for axis in np.meshgrid(*axes))
    turn = np.cos(2 * angle) * np.diag([1, -1]) + np.sin(2 * angle) * (1 - np.eye(2))
    errors = np.sqrt(noise.diagonal(0, 1, 2))
    correlation = (noise / errors[:, None] / errors[..., None]).mean(axis=0)
    root = errors.mean(axis=0)[:, None] * np.linalg.cholesky(correlation)
    prior = np.exp(t) * root @ (np.eye(2) + np.tanh(x) * turn) @ root.T
    precisions = np.linalg.inv(prior[:, None] + noise)
    error = np.linalg.inv(precisions.sum(axis=1))
    residuals = estimate - np.matvec(error, np.matvec(precisions, estimate).sum(axis=1))[:, None]
    pulls = np.matvec(precisions, residuals)
    logs = np.linalg.slogdet(precisions)[1].sum(axis=1) + np.linalg.slogdet(error)[1]
    logs = (logs - (pulls * residuals).sum(axis=(1, 2))) / 2
    z = special.expit(t)
    logs += (
        stats.beta.logpdf(z, 1, 0.25) + np.log(z * (1 - z)) + np.log(np.sinh(x) / (1 + np.cosh(x)) ** 3)
    ).ravel()
    means, shrinkage = estimate - np.matvec(noise, pulls), noise @ precisions
    variances = (noise - shrinkage @ noise + shrinkage @ error[:, None] @ shrinkage.mT).diagonal(0, 2, 3)
    weights, mean, sd = _mixture(logs, means, variances)
    return mean, sd, lambda value: np.tensordot(weights, stats.norm.cdf(value, means, variances**0.5), 1)
