"""What Python users expect of results: indices, completion, help and plain errors."""

import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxbayes as jb
from jaxbayes import credibility, likelihoods
from jaxbayes import distributions as dist

RNG = np.random.default_rng(0)
Y, SE, X = RNG.normal(0, 3, 12), RNG.uniform(0.5, 2, 12), RNG.normal(size=12)
GAPPY = np.where(np.arange(12) == 4, np.nan, Y)
ROWS, COUNTS = likelihoods.Normal(GAPPY, SE), likelihoods.Poisson(RNG.poisson(np.exp(1 + X)), 2)
VECTORS = likelihoods.MultivariateNormal(np.column_stack([Y, Y + 3 * X]), np.eye(2))
REPEATS = Y[:, None] + RNG.normal(size=(12, 3))
SLOW = pytest.mark.end_to_end


def case(name, build, *marks):
    return pytest.param(build, id=name, marks=marks)


POSTERIORS = [
    case("conjugate", lambda: jb.posterior(ROWS, dist.Normal(X, 2))),
    case("point", lambda: jb.posterior(ROWS, dist.PointMass(1))),
    case("laplace", lambda: jb.posterior(ROWS, dist.Laplace(0, 2))),
    case("uniform", lambda: jb.posterior(ROWS, dist.Uniform(0, 5))),
    case("scale mixture", lambda: jb.posterior(ROWS, dist.StudentT(4, 0, 2)), SLOW),
    case("quadrature", lambda: jb.posterior(ROWS, jb.posterior(ROWS, dist.Logistic(0, 2))), SLOW),
    case(
        "location", lambda: jb.posterior(likelihoods.Location(REPEATS, dist.Logistic()), dist.Normal()), SLOW
    ),
    case("mixture", lambda: jb.posterior(ROWS, dist.Mixture([1, 2], [dist.PointMass(0), dist.Normal(X, 2)]))),
    case("vector", lambda: jb.posterior(VECTORS, dist.MultivariateNormal([0, 1], np.eye(2))), SLOW),
    case(
        "updated",
        lambda: jb.posterior(
            likelihoods.NormalSample(REPEATS[..., None]), dist.NormalWishart([0], 1, df=4, scale=[[1]])
        ),
        SLOW,
    ),
    case("two-stage", lambda: jb.fit(ROWS, dist.Normal, covariates=X).posterior()),
    case("two-stage counts", lambda: jb.fit(COUNTS, dist.Gamma).posterior()),
    case("two-stage new rows", lambda: jb.fit(ROWS, dist.Normal).apply(likelihoods.Normal(X, 1))),
    case("two-stage vectors", lambda: jb.fit(VECTORS, dist.MultivariateNormal).posterior(), SLOW),
    case("learned", lambda: jb.fit(ROWS, dist.AdaptiveShrinkage).posterior()),
    case("learned new rows", lambda: jb.fit(ROWS, dist.PointNormal).apply(likelihoods.Normal(9 * Y, 1))),
    case("learned vectors", lambda: jb.fit(VECTORS, dist.AdaptiveShrinkage).apply(VECTORS), SLOW),
]


def summaries(post):
    names = "mean", "sd", "status", "credibility", "prior_mean", "log_marginal", "lfsr", "s_value", "q_value"
    return [*(getattr(post, name) for name in names), *post.interval()]


def assert_indexed(post, index, rtol=1e-7):
    rows = post[index]
    assert rows.batch_shape == np.zeros(post.batch_shape)[index].shape
    for found, whole in zip(summaries(rows), summaries(post), strict=True):
        np.testing.assert_allclose(found, whole[index], rtol=rtol, atol=1e-12, strict=True)


@pytest.mark.parametrize("build", POSTERIORS)
def test_an_indexed_posterior_has_the_indexed_summaries(build):
    post = build()
    assert len(post) == 12
    for index in 3, -8, slice(None, None, -2), Y > 0, [7, 7, 0], np.array([[1, 2], [4, 1]]):
        assert_indexed(post, index)


def test_many_rows_are_indexed():
    rows = likelihoods.Normal(np.random.default_rng(1).normal(0, 2, 20_000), 1)
    assert_indexed(jb.fit(rows, dist.Normal).posterior(), slice(5, 9))


@pytest.mark.parametrize(
    "index", [1, [0, 0], (..., 2), (None, 1), ([0, 1], [2, 2]), (slice(None), [1, 1]), slice(0), (1, 2)]
)
def test_rows_that_broadcast_are_indexed(index):
    assert_indexed(jb.posterior(likelihoods.Normal(Y[:2, None], 1), dist.Normal(X[:3], 2)), index)


def test_an_index_is_checked_and_may_be_traced():
    post = jb.posterior(likelihoods.Normal(jnp.asarray(Y), 1.0), dist.Normal(0.0, 1.0))
    np.testing.assert_allclose([row.mean for row in post[:3]], Y[:3] / 2, rtol=1e-6)
    np.testing.assert_allclose(post[post.mean > 0].mean, Y[Y > 0] / 2, rtol=1e-6)
    np.testing.assert_allclose(jax.jit(lambda post, i: post[i].mean)(post, 5), Y[5] / 2, rtol=1e-6)
    for index in 12, jnp.array([12]), (0, 0):
        with pytest.raises(IndexError):
            post[index]
    with pytest.raises(TypeError, match="one row has no length"):
        len(post[0])


@SLOW
def test_one_of_a_batch_of_fits_still_shares_its_hyperparameters_in_a_draw(x64):
    fits = jax.vmap(lambda y: jb.fit(likelihoods.Normal(y, 5.0), dist.Normal))(jnp.array([Y, X]))
    assert fits.batch_shape == (2,)
    assert_indexed(post := fits.posterior(), 1)
    whole, one = post.sample(0, 4000)[:, 1], post[1].sample(1, 4000)
    assert float(one.sum(axis=1).std()) == pytest.approx(float(whole.sum(axis=1).std()), rel=0.1)


def test_a_posterior_is_true_and_is_no_array():
    post = jb.posterior(ROWS, dist.Normal())
    assert all([post[0], post[:0]])
    for convert in np.asarray, jnp.asarray:
        with pytest.raises(TypeError, match="a posterior is not an array"):
            convert(post)


def results():
    fits = [jb.fit(ROWS, dist.Normal, method=method) for method in ("ml", "bayes")]
    fits += [jb.fit(ROWS, dist.AdaptiveShrinkage), credibility.buhlmann_straub(REPEATS)]
    fits += [credibility.hachemeister(REPEATS, covariates=np.arange(3.0))]
    return fits


def test_one_fit_has_no_batch():
    assert [fit.batch_shape for fit in [*results(), jb.fit(ROWS, dist.Normal).predictor]] == [()] * 6


def test_completion_shows_the_documented_names():
    manual = " ".join(page.read_text() for page in (Path(__file__).parents[1] / "docs").glob("*.md"))
    words = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.S))))
    fits, suffixes = results(), {"csv", "json", "parquet", "py", "xlsx"}
    posteriors = [fit.posterior() for fit in fits] + [jb.posterior(ROWS, dist.Laplace())]
    for each in *fits, *posteriors, ROWS, COUNTS, dist.Beta(1, 2), dist.StudentT(3):
        assert set(dir(each)) <= words
    fits += [jb.fit(ROWS, dist.Normal, formula="(1 | a)", covariates={"a": np.arange(12) % 4}, method="ml")]
    assert set(dir(fits[-1])) <= words
    for variable, shown in ("fit", fits), ("post", posteriors), ("premiums", posteriors):
        found = {name for each in shown for name in dir(each)}
        # A field that is None is hidden.
        found |= {name for each in shown for name, value in vars(each).items() if value is None}
        assert set(re.findall(rf"\b{variable}\.(\w+)", manual)) - suffixes <= found
    assert dir(COUNTS) == ["batch_shape", "count", "event_shape", "exposure", "log_prob", "support"]


def test_completion_shows_no_internals_of_families_and_learned_priors():
    options = dist.AdaptiveShrinkage([1], covariances=[np.eye(2)]), dist.Nonparametric([0, 1])
    for prior in *options, dist.PointNormal(), dist.PointLaplace():
        assert dir(prior) == sorted(inspect.signature(type(prior)).parameters)
    methods = {"from_log_c", "mean", "natural", "observe", "variance", "variance_coefficients"}
    assert set(dir(jb.ExponentialFamily(jnp.exp))) == methods | {"domain", "event_ndim", "log_normalizer"}


def test_completion_shows_each_constructors_arrays():
    for module in dist, likelihoods:
        for kind in (getattr(module, name) for name in module.__all__):
            if getattr(kind, "documented", ""):
                fields = set(inspect.signature(kind).parameters) & set(kind.__dataclass_fields__)
                arrays = {
                    name for name in fields if not kind.__dataclass_fields__[name].metadata.get("static")
                }
                assert arrays <= set(dir(kind.unchecked()))


def test_completion_shows_what_a_users_class_adds():
    class Skewed(dist.LocationScale):
        tilt: float

        def mode(self): ...

    assert set(dir(Skewed.unchecked())) - set(dir(dist.Normal())) == {"tilt", "mode"}


def test_signatures_are_short_enough_to_read():
    for module in jb, credibility, dist, likelihoods:
        for name in set(module.__all__) - {"shrink"}:
            if inspect.isfunction(function := getattr(module, name)):
                assert len(str(inspect.signature(function))) < 450, name


@pytest.mark.parametrize("function", [jb.fit, jb.posterior])
@pytest.mark.parametrize(
    ("data", "prior", "message"),
    [
        (dist.Normal(Y, 1), dist.Normal(), "data must .* but got jaxbayes.distributions.Normal$"),
        (likelihoods.Normal, dist.Normal(), "got the class jaxbayes.likelihoods.Normal itself"),
        (Y, dist.Normal(), "got numpy.ndarray$"),
        ([1], dist.Normal(), "got list$"),
        (ROWS, likelihoods.Normal(0, 1), "prior must .* but got jaxbayes.likelihoods.Normal$"),
        (ROWS, likelihoods.Normal, "prior must .* but got the class jaxbayes.likelihoods.Normal"),
    ],
)
def test_an_error_says_which_normal(function, data, prior, message):
    with pytest.raises(TypeError, match=message):
        function(data, prior)


def test_an_integer_is_a_seed():
    post = jb.posterior(likelihoods.Normal(2.0, 1), dist.Normal())
    draws = post.sample(7, 1000)
    assert stats.kstest(draws, stats.norm(1, 0.5**0.5).cdf).pvalue > 0.01
    for same in np.int64(7), jax.random.key(7), jax.random.PRNGKey(7):
        np.testing.assert_array_equal(post.sample(same, np.int64(1000)), draws)
    assert jax.vmap(post.sample)(jnp.arange(3)).shape == (3,)
    for wrong in None, 0.5, RNG:
        with pytest.raises(TypeError, match="key must be a JAX key or an integer seed"):
            post.sample(wrong)
