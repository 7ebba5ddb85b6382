"""Learned priors, beside R's ashr, mixsqp and mashr. Each race fits, then summarises every row."""

import dataclasses
import functools
import time

import numpy as np

import jaxbayes as jb
from bench.credibility import against_r
from bench.harness import Race, benchmark, paced
from jaxbayes import distributions as dist
from jaxbayes import likelihoods

PENALTY = 9
OUTCOMES = 5


def sparse_effects(rows):
    rng = np.random.default_rng(1)
    se = np.exp(rng.normal(-0.7, 0.5, rows))
    return rng.normal(size=rows) * np.hypot(se, rng.choice([0, 0.5, 2], rows, p=[0.7, 0.2, 0.1])), se


def three_clusters(rows):
    rng = np.random.default_rng(2)
    se = rng.uniform(0.5, 1.5, rows)
    return rng.choice([-2, 0, 3], rows, p=[0.2, 0.6, 0.2]) + se * rng.normal(size=rows), se


def shared_effects(rows):
    """Null, equal, independent, or in the first outcome alone."""
    rng = np.random.default_rng(3)
    kind, draws = rng.choice(4, (rows, 1), p=[0.55, 0.15, 0.15, 0.15]), rng.normal(0, 2, (rows, OUTCOMES))
    effects = np.choose(kind, [0, draws[:, :1], draws, draws * np.eye(OUTCOMES)[0]])
    se = rng.uniform(0.5, 1.5, effects.shape)
    return effects + se * rng.normal(size=se.shape), se


def shrink(data, layout, summaries=("mean", "sd", "lfsr"), method="ml"):
    fit = jb.fit(data, layout, method=method)
    post = fit.posterior()
    return fit, [getattr(post, name) for name in summaries]


def race(name, run, penalty, package, body, columns, target):
    """The peer gives its objective and then its summaries. Ours must be as high, and the rest close."""
    for found in against_r(name, None, package, body, columns, target, tolerance=0.05):
        start = time.perf_counter()
        fit, _ = run()
        cold = time.perf_counter() - start
        objective = fit.log_likelihood + (penalty * np.log(fit.prior.weights[0]) if penalty else 0)
        theirs, *summaries = found.peer()
        if not objective >= theirs - 1e-6:
            raise AssertionError(f"{name}: the objective is {theirs - objective:.1e} below the peer's")
        yield dataclasses.replace(
            found,
            name=f"{name} (objective {objective - theirs:+.0e}, {cold:.0f} s cold)",
            ours=lambda: np.concatenate([x.ravel(order="F") for x in run()[1]]),
            peer=lambda answer=np.array(summaries): answer,  # noqa: B008
        )


@benchmark
def adaptive():
    estimate, se = sparse_effects(200_000)
    body = f"""
        fit <- ash(data$estimate, data$se, mixcompdist = "normal",
                   outputlevel = c("fitted_g", "loglik", "PosteriorMean", "PosteriorSD", "lfsr"))
        c(fit$loglik + {PENALTY} * log(fit$fitted_g$pi[1]), get_pm(fit), get_psd(fit), get_lfsr(fit))"""

    def run():
        return shrink(likelihoods.Normal(estimate, se), dist.AdaptiveShrinkage)

    columns = {"estimate": estimate, "se": se}
    yield from race("Adaptive shrinkage, 2e5 rows", run, PENALTY, "ashr", body, columns, 30)


@benchmark
def adaptive_uniform():
    estimate, se = sparse_effects(200_000)
    body = f"""
        fit <- ash(data$estimate, data$se,
                   outputlevel = c("fitted_g", "loglik", "PosteriorMean", "PosteriorSD", "lfsr"))
        c(fit$loglik + {PENALTY} * log(fit$fitted_g$pi[1]), get_pm(fit), get_psd(fit), get_lfsr(fit))"""

    def run():
        return shrink(likelihoods.Normal(estimate, se), dist.AdaptiveShrinkage(components="uniform"))

    columns = {"estimate": estimate, "se": se}
    yield from race("Uniform components, 2e5 rows", run, PENALTY, "ashr", body, columns, 30)


@benchmark
def nonparametric():
    estimate, se = three_clusters(50_000)
    body = """
        grid <- seq(-6, 7, length.out = 100)
        L <- dnorm(outer(data$estimate, grid, "-") / data$se) / data$se
        w <- mixsqp(L, control = list(verbose = FALSE))$x
        sums <- L %*% cbind(w, w * grid, w * grid^2)
        mean <- sums[, 2] / sums[, 1]
        c(sum(log(sums[, 1])), mean, sqrt(pmax(sums[, 3] / sums[, 1] - mean^2, 0)))"""

    def run():
        return shrink(likelihoods.Normal(estimate, se), dist.Nonparametric(np.linspace(-6, 7, 100)))

    yield from race("NPMLE, 5e4 rows × 100", run, 0, "mixsqp", body, {"estimate": estimate, "se": se}, 10)


@benchmark
def adaptive_vectors():
    estimate, se = shared_effects(10_000)
    body = f"""
        set <- mash_set_data(as.matrix(data[, 1:{OUTCOMES}]), as.matrix(data[, -(1:{OUTCOMES})]))
        fit <- mash(set, cov_canonical(set), verbose = FALSE)
        c(fit$loglik + {PENALTY} * log(fit$fitted_g$pi[1]), get_pm(fit), get_psd(fit), get_lfsr(fit))"""

    def run():
        data = likelihoods.MultivariateNormal(estimate, se[..., None] ** 2 * np.eye(OUTCOMES))
        return shrink(data, dist.AdaptiveShrinkage)

    columns = {f"column{i}": x for i, x in enumerate(np.hstack([estimate, se]).T)}
    yield from race("Multivariate adaptive shrinkage, 1e4 × 5", run, PENALTY, "mashr", body, columns, 10)


@benchmark
def learned_covariances():
    """The errors' geometric mean is 1, where the ridge on a learned pattern is mashr's."""
    estimate, se = shared_effects(10_000)
    estimate, se = np.array([estimate, se]) / np.exp(np.log(se).mean())
    body = f"""
        set <- mash_set_data(as.matrix(data[, 1:{OUTCOMES}]), as.matrix(data[, -(1:{OUTCOMES})]))
        set <- mash_update_data(set, V = estimate_null_correlation_simple(set))
        strong <- get_significant_results(mash_1by1(set), 0.05)
        fit <- mash(set, c(cov_canonical(set), cov_ed(set, cov_pca(set, 3, strong), strong)), verbose = FALSE)
        c(fit$loglik + {PENALTY} * log(fit$fitted_g$pi[1]), get_pm(fit), get_psd(fit), get_lfsr(fit))"""

    def run():
        data = likelihoods.MultivariateNormal(estimate, se[..., None] ** 2 * np.eye(OUTCOMES))
        return shrink(data, dist.AdaptiveShrinkage(principal_components=3, fit_correlation=True))

    columns = {f"column{i}": x for i, x in enumerate(np.hstack([estimate, se]).T)}
    yield from race("Learned covariances, 1e4 × 5", run, PENALTY, "mashr", body, columns, 10)


@benchmark
def nonparametric_counts():
    rng = np.random.default_rng(4)
    exposure = np.exp(rng.normal(1, 1, 10**6))
    count = rng.poisson(exposure * rng.gamma(2, 0.5, len(exposure)))
    for method in "ml", "bayes":
        run = functools.partial(
            shrink, likelihoods.Poisson(count, exposure), dist.Nonparametric, ("mean", "sd"), method
        )
        yield paced(f"Nonparametric by {method}, 1e6 Poisson rows", run, 5)


@benchmark
def adaptive_scaling():
    """Time is linear in the rows if ten times as many take about ten times as long."""
    many, few = (
        functools.partial(shrink, likelihoods.Normal(*sparse_effects(rows)), dist.AdaptiveShrinkage)
        for rows in (10**7, 10**6)
    )
    yield Race("Adaptive shrinkage, 1e7 rows", many, "10 × 1e6 rows", few, 0.8, None, lambda t: 10 * t)
