"""The shape of the core: what a fit compiles, its optimisers, and its imports."""

import ast
import graphlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compilations import no_compiling, programs
from scipy import optimize

import jaxbayes as jb
from jaxbayes import distributions as dist
from jaxbayes import families, likelihoods
from jaxbayes.inference.marginal.terms import log_information
from jaxbayes.numerics import newton


def draw(model, rows):
    rng = np.random.default_rng(rows)
    size, options = rng.integers(10, 300, rows), {}
    if "covariate" in model:
        options["covariates"] = rng.normal(size=rows)
    if "reml" in model or "moments" in model:
        options["method"] = model.split()[1]
    data = {
        "normal": lambda: likelihoods.Normal(rng.normal(0, np.hypot(0.2, size**-0.5)), size**-0.5),
        "poisson": lambda: likelihoods.Poisson(rng.poisson(size * rng.gamma(4, 0.05, rows)), size),
        "binomial": lambda: likelihoods.Binomial(rng.binomial(size, rng.beta(4, 16, rows)), size),
        "variance": lambda: likelihoods.Variance(rng.f(size, 7), size),
        "multinomial": lambda: likelihoods.Multinomial(rng.multinomial(size, rng.dirichlet([2, 5, 3], rows))),
    }[model.split()[0]]()
    return data, options


def shrink(model, rows):
    data, options = draw(model, rows)
    post = jb.fit(data, data.form, **options).posterior()
    assert np.isfinite([post.mean, post.sd, *post.interval(0.95)]).all()


@pytest.mark.parametrize(
    "model",
    [
        "normal",
        "poisson",
        "binomial",
        "variance",
        "multinomial",
        "normal reml",
        "variance moments",
        "normal covariate",
    ],
)
@pytest.mark.end_to_end
def test_after_a_small_and_a_large_input_no_row_count_compiles(model):
    jax.clear_caches()
    with programs() as small:
        shrink(model, 70)
    assert len(small) <= 6
    shrink(model, 20_000)
    with no_compiling():
        for rows in 5, 23, 700, 5_000, 140_000 if "normal" in model else 17_000:
            shrink(model, rows)


@pytest.mark.end_to_end
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_a_thousand_row_counts_leave_memory_flat():
    def use():
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
        return np.array([len(Path("/proc/self/maps").read_text().splitlines()), resident])

    for rows in 5, 1_005:
        shrink("normal", rows)
    before = use()
    for rows in range(6, 1_005):
        shrink("normal", rows)
    assert (use() - before < [100, 50e6]).all()


@pytest.mark.parametrize("model", ["normal", "binomial", "normal reml", "normal covariate"])
def test_a_predictor_holds_no_rows_and_applies_as_its_fit_does(model):
    (data, options), (new, other) = draw(model, 311), draw(model, 7)
    fit, covariates = jb.fit(data, data.form, **options), other.get("covariates")
    assert not [x for x in jax.tree.leaves(fit.predictor) if 311 in np.shape(x)]
    np.testing.assert_array_equal(fit.predictor.apply(new, covariates).mean, fit.apply(new, covariates).mean)


def test_newtons_method_is_an_optax_transformation(x64):
    def rosenbrock(x):
        return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2

    box = newton.Box(jnp.full(2, -2.0), jnp.array([0.5, 2]), jnp.ones(2))
    method = optax.chain(newton.newton(box), optax.identity())

    def step(carry, _):
        point, state = carry
        value, gradient, hessian = newton.expand(rosenbrock, point)
        updates, state = method.update(gradient, state, point, value=value, hessian=hessian)
        return (optax.apply_updates(point, updates), state), None

    start = jnp.array([-1.2, 1])
    found = jax.lax.scan(step, (start, method.init(start)), length=60)[0][0]
    best = optimize.minimize(
        optimize.rosen, start, jac=optimize.rosen_der, bounds=[(-2, 0.5), (-2, 2)], tol=1e-14
    )
    np.testing.assert_allclose(found, best.x, rtol=1e-7)


def test_a_first_order_optimiser_takes_no_second_derivative():
    @jax.custom_jvp
    def slope(x):
        return jnp.exp(x)

    @slope.defjvp
    def refuse(*_):
        raise AssertionError("a second derivative was taken")

    exp = jax.custom_jvp(lambda x: jnp.exp(x))
    exp.defjvps(lambda tangent, _, x: tangent * slope(x))
    data = likelihoods.Normal([-3.0, 0, 3], 1)
    fit = jb.fit(data, lambda x: dist.Normal(x[0], exp(x[1])), params=np.ones(2), optimizer=optax.sgd(0.5))
    assert fit.prior.scale**2 == pytest.approx(5, rel=1e-7)
    with pytest.raises(AssertionError, match="second derivative"):
        jb.fit(data, lambda x: dist.Normal(x[0], exp(x[1])), params=np.ones(2))


@pytest.mark.parametrize("kind", [likelihoods.Binomial, likelihoods.Poisson])
def test_the_log_variance_of_counts_is_the_log_normalisers(kind):
    eta = np.array([-40, -3, 0.5, 40])
    np.testing.assert_allclose(
        log_information(kind(1, 2), eta), np.log(kind.family.variance(eta)), rtol=1e-14
    )


def test_a_multinomials_variance_function_is_the_log_normalisers():
    eta, family = np.array([0.3, -1, 2]), families.multinomial
    found = likelihoods.Multinomial([1, 1, 1]).unit_variance(family.mean(eta))
    np.testing.assert_allclose(found, family.variance(eta).diagonal(), rtol=1e-14)


@pytest.mark.parametrize("model", ["normal", "normal reml", "binomial", "variance"])
@pytest.mark.parametrize(
    "strict",
    [
        lambda: jax.debug_nans(True),
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.numpy_dtype_promotion("strict"),
    ],
    ids=["nans", "ranks", "dtypes"],
)
def test_fits_work_under_jaxs_strict_settings(model, strict):
    with strict():
        shrink(model, 30)


def test_a_call_changes_no_setting():
    before = dict(jax.config.values), np.geterr()
    shrink("poisson", 12)
    assert (jax.config.values, np.geterr()) == before


def test_no_files_import_each_other_in_a_cycle():
    root = Path(jb.__file__).parent
    paths = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts): path for path in root.rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    del paths["jaxbayes"]  # whose names load on first use

    def imports(path):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                yield whole if (whole := f"{node.module}.{alias.name}") in paths else node.module

    graph = {name: {x for x in imports(path) if x in paths} for name, path in paths.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(paths)
