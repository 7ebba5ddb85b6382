"""Linear mixed models by dense n × n algebra, and simulated designs."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import likelihoods


def fit(y, formula, columns, method="reml", se=None, **options):
    data = likelihoods.Normal(y, 1.0 if se is None else se)
    return jb.fit(
        data,
        dist.Normal,
        formula=formula,
        covariates=columns,
        method=method,
        **{"fit_noise": se is None} | options,
    )


def indicators(codes, *slopes):
    """Z, with a level's terms side by side."""
    return (
        np.eye(codes.max() + 1)[codes][:, :, None] * np.stack(slopes or [codes * 0 + 1], -1)[:, None]
    ).reshape(len(codes), -1)


class Dense(NamedTuple):
    y: np.ndarray
    x: np.ndarray
    z: list
    noise: np.ndarray

    def prior(self, covariances):
        return linalg.block_diag(
            *(np.kron(np.eye(z.shape[1] // len(c)), c) for z, c in zip(self.z, covariances, strict=True))
        )

    def log_likelihood(self, covariances, scale, restricted):
        z = np.hstack(self.z)
        total = z @ self.prior(covariances) @ z.T + np.diag(scale * self.noise)
        inverse = np.linalg.inv(total)
        information = self.x.T @ inverse @ self.x
        gaps = self.y - self.x @ np.linalg.solve(information, self.x.T @ inverse @ self.y)
        logs = (
            np.linalg.slogdet(2 * np.pi * total)[1]
            + restricted * np.linalg.slogdet(information / (2 * np.pi))[1]
        )
        return -(logs + gaps @ inverse @ gaps) / 2

    def posterior(self, covariances, scale):
        """The joint mean and covariance of the coefficients and all effects, from Henderson's equations."""
        whole = np.hstack([self.x, *self.z])
        weighted = whole.T / (scale * self.noise)
        penalty = linalg.block_diag(np.zeros((self.x.shape[1],) * 2), np.linalg.inv(self.prior(covariances)))
        covariance = np.linalg.inv(weighted @ whole + penalty)
        return covariance @ weighted @ self.y, covariance


def crossed(seed=0, rows=120, levels=(12, 7), sds=(1.0, 0.7)):
    rng = np.random.default_rng(seed)
    a, b = (rng.permutation(rows) % count for count in levels)
    x = rng.normal(size=rows)
    y = (
        1
        + x
        + rng.normal(0, sds[0], levels[0])[a]
        + rng.normal(0, sds[1], levels[1])[b]
        + rng.normal(size=rows)
    )
    return y, {"a": a, "b": b, "x": x}


def two_factors(kind, rows, seed=0):
    """A large design: `random`, `clustered`, `nearly nested` or `disconnected`."""
    rng, first, second = np.random.default_rng(seed), rows // 10, rows // 30
    a = rng.choice(first, rows, p=(sizes := rng.lognormal(size=first)) / sizes.sum())
    size, strays = {
        "random": (1, 1),
        "clustered": (10, 0.03),
        "nearly nested": (1, 0.03),
        "disconnected": (5, 0),
    }[kind]
    near = (a * second // first // size * size + rng.integers(0, size, rows)) % second
    b = np.where(rng.random(rows) < strays, rng.integers(0, second, rows), near)
    x = rng.normal(size=rows)
    return x + rng.normal(0, 0.7, first)[a] + rng.normal(0, 0.5, second)[b] + rng.normal(size=rows), {
        "a": a,
        "b": b,
        "x": x,
    }
