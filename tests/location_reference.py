"""A slow, independent answer to location problems, and seeded problems of every awkward kind.

The reference is Gauss-Legendre in extended precision, on a mesh that halves towards every
observation, the prior's centre and every mode.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxbayes import distributions as dist
from jaxbayes import likelihoods

FAMILIES = {
    "normal": dist.Normal,
    "student_t": dist.StudentT,
    "cauchy": dist.Cauchy,
    "laplace": dist.Laplace,
    "logistic": dist.Logistic,
    "exponential_power": dist.ExponentialPower,
    "horseshoe": dist.Horseshoe,
}
NOISES = list(FAMILIES)[:5]


def log_density(x, family, scale, loc=0.0, df=1.0, power=None):
    z = abs(x - loc) / scale
    if family == "normal":
        value = -(z * z + np.log(2 * np.pi)) / 2
    elif family in ("student_t", "cauchy"):
        value = -(df + 1) / 2 * np.log1p(z * z / df) - np.log(df) / 2 - special.betaln(df / 2, 0.5)
    elif family == "laplace":
        value = -z - np.log(2)
    elif family == "logistic":
        value = -z - 2 * np.log1p(np.exp(-z))
    elif family == "exponential_power":
        value = -(z**power) - np.log(2 * special.gamma(1 + 1 / power))
    else:
        half = np.maximum(np.asarray(z * z / 2, float), 1e-300)
        near, far = np.minimum(half, 500), 1 / np.maximum(half, 500)
        series = far * np.polyval([720, -120, 24, -6, 2, -1, 1], far)
        value = np.log(
            np.where(half < 500, np.exp(near) * special.exp1(near), series) / np.sqrt(2 * np.pi**3)
        )
    return value - np.log(scale)


class Answer(NamedTuple):
    mean: float
    variance: float
    log_marginal: float
    cdf: float


def solve(problem, below=0.0):
    """The moments, the log marginal, and the probability below a point."""
    loc = np.longdouble(problem["prior"]["loc"])
    y, prior = np.asarray(problem["y"], np.longdouble) - loc, problem["prior"] | {"loc": 0.0}
    finest = min(prior["scale"], np.min(problem["noise"]["scale"]) / len(y))

    def log_joint(theta):
        return log_density(theta, **prior) + log_density(theta[..., None] - y, **problem["noise"]).sum(
            axis=-1
        )

    def around(points, low, high):
        steps = finest * 2.0 ** np.arange(low, high)
        return np.unique(np.asarray(points)[:, None] + np.concatenate([-steps, [0], steps]))

    reach = np.log2((abs(y).max() + prior["scale"] + finest) / finest) + 2
    edges = np.unique([*around(y, -1, reach), *around([0], -50, reach + 90), below - loc])
    logs = log_joint(edges)
    modes = []
    for peak in np.flatnonzero((logs[1:-1] >= logs[:-2]) & (logs[1:-1] > logs[2:]))[:40]:
        low, high = edges[peak], edges[peak + 2]
        for _ in range(14):
            grid = np.linspace(low, high, 21)
            best = np.clip(np.argmax(log_joint(grid)), 1, 19)
            low, high = grid[best - 1], grid[best + 1]
        modes.append(low)
    edges = np.unique([*edges, *around(modes, -12, reach)])
    roots, weights = np.polynomial.legendre.leggauss(20)
    theta = edges[:-1, None] + np.diff(edges)[:, None] * (roots + 1) / 2
    logs = log_joint(theta)
    mass = np.exp(logs - logs.max()) * np.diff(edges)[:, None] * weights / 2
    total = mass.sum()
    mean = (mass * theta).sum() / total
    variance = (mass * (theta - mean) ** 2).sum() / total
    return Answer(
        *map(
            float, (mean + loc, variance, logs.max() + np.log(total), mass[theta < below - loc].sum() / total)
        )
    )


def random_problem(rng, noise_family, prior_family, most=10):
    def shape(family):
        if family == "exponential_power":
            return {"power": rng.choice([0.5, 0.8, 1.5, 4.0])}
        return {"df": rng.choice([1.5, 2, 3, 7, 30])} if family == "student_t" else {}

    n, noise, scale, loc = rng.integers(1, most + 1), rng.uniform(0.5, 2), rng.uniform(0.5, 3), rng.normal()
    y = loc + scale * rng.normal() + noise * rng.standard_t(rng.choice([1, 3, 30]), n)
    kind = rng.choice(
        ["plain", "outlier", "conflict", "clusters", "wide", "narrow", "ties", "symmetric", "units"]
    )
    far = rng.choice([-1, 1]) * 10 ** rng.uniform(0.5, 6)
    if kind == "outlier":
        y[: 1 + n // 6] += far
    elif kind == "conflict":
        y += np.sign(far) * abs(far) ** 0.6
    elif kind == "clusters":
        y, scale = y + far * (-1) ** np.arange(n), scale * abs(far)
    elif kind == "wide":
        y, scale = y + rng.choice([0, far]), scale * abs(far)
    elif kind == "narrow":
        scale /= abs(far)
    elif kind == "ties":
        y = rng.choice([loc, y[0], loc + 1e-9], n)
    elif kind == "symmetric":
        y = loc + (y - y[::-1])
    elif kind == "units":
        unit, shift = rng.choice([[1e-8, 0], [1e8, 0], [1, 1e6]])
        y, noise, scale, loc = y * unit + shift, noise * unit, scale * unit, loc * unit + shift
    return {
        "name": str(kind),
        "y": y.tolist(),
        "noise": {"family": noise_family, "scale": noise, **shape(noise_family)},
        "prior": {"family": prior_family, "loc": loc, "scale": scale, **shape(prior_family)},
    }


def as_batch(problems, width=None):
    """Problems that share their families, as one likelihood and one prior."""

    def stack(part, index):
        first = problems[0][part]
        values = {
            name: np.array([p[part][name] for p in problems])[index] for name in first if name != "family"
        }
        return FAMILIES[first["family"]](**values)

    width = width or max(len(problem["y"]) for problem in problems)
    y = [problem["y"] + [np.nan] * (width - len(problem["y"])) for problem in problems]
    return likelihoods.Location(y, stack("noise", np.s_[:, None])), stack("prior", np.s_[:])


def errors(posterior, answers):
    """Each row's error in the mean, the variance and the log marginal, beyond rounding the mean."""
    mean, variance, log_marginal = np.transpose([answer[:3] for answer in answers])
    return np.array(
        [
            np.maximum(0, abs(posterior.mean - mean) - 4 * np.spacing(abs(mean))) / np.sqrt(variance),
            abs(posterior.variance / variance - 1),
            abs(posterior.log_marginal - log_marginal) / np.maximum(1, abs(log_marginal)),
        ]
    )
