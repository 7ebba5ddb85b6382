"""The scikit-learn encoder."""

import datetime
import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from reference import CASES
from scipy import optimize, special
from sklearn import model_selection
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder
from sklearn.utils.estimator_checks import check_estimator

from jaxbayes.sklearn import ShrinkageEncoder

either_way = pytest.mark.parametrize("joint", [True, False], ids=["joint", "by column"])


def case(name):
    expected = json.loads((CASES / name / "expected.json").read_text(encoding="utf-8"))
    return pl.read_csv(CASES / name / "data.csv"), expected["values"]


def crossed(rows=120, sizes=(12, 7), seed=0):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, sizes, (rows, len(sizes)))
    effects = sum(rng.normal(size=size)[codes] for size, codes in zip(sizes, X.T, strict=True))
    return X, effects + rng.normal(size=rows)


def encoded(X, y, weight=None, **options):
    return ShrinkageEncoder(**options).fit(X, y, weight).transform(X)


def test_by_column_gives_the_premiums_of_actuar():
    table, values = case("buhlmann_straub_hachemeister")
    expected = values["unbiased"]
    encoder = ShrinkageEncoder(joint=False, target_type="continuous")
    encoder.fit(table.select("group"), table["value"], table["weight"])
    assert_allclose(encoder.encodings_[0], expected["premium"], rtol=1e-10)
    assert_allclose(encoder.transform(pl.DataFrame({"group": [9]})), expected["collective_mean"], rtol=1e-10)


def test_jointly_gives_the_effects_of_lme4():
    table, values = case("mixed_penicillin")
    expected = values["reml"]
    encoder = ShrinkageEncoder(target_type="continuous").fit(table.drop("diameter"), table["diameter"])
    assert_allclose(encoder.unseen_, expected["coefficients"]["(Intercept)"], rtol=1e-8)
    for k, effects in enumerate(expected["effects"].values()):
        assert list(encoder.categories_[k]) == effects["levels"]
        assert_allclose(encoder.encodings_[k] - encoder.unseen_[k], np.ravel(effects["values"]), rtol=1e-4)


def test_a_joint_fit_weights_rows_as_generalised_least_squares_does():
    X, y = crossed()
    weight = np.random.default_rng(1).lognormal(size=len(y))
    same = [column[:, None] == column for column in X.T]

    def solve(logs):
        covariance = np.tensordot(np.exp(logs), [*same, np.diag(1 / weight)], 1)
        inverse = np.linalg.inv(covariance)
        pull = inverse @ (y - (mean := (inverse @ y).sum() / inverse.sum()))
        deviance = np.linalg.slogdet(covariance)[1] + np.log(inverse.sum()) + (y - mean) @ pull
        return deviance, [mean + np.exp(log) * x @ pull for log, x in zip(logs, same, strict=False)]

    expected = solve(optimize.minimize(lambda x: solve(x)[0], np.zeros(3)).x)[1]
    assert_allclose(encoded(X, y, weight).T, expected, atol=1e-4)


def test_classes_by_column_are_credibility_estimates_of_their_frequencies():
    X, y = crossed()
    labels = np.array(["low", "middle", "high"])[np.digitize(y, [-1, 1])]
    encoder = ShrinkageEncoder(joint=False).fit(X, labels)
    names = [f"{column}_{label}" for column in ("x0", "x1") for label in ("high", "low", "middle")]
    assert list(encoder.get_feature_names_out()) == names
    for name, found in zip(names, encoder.transform(X).T, strict=True):
        codes, marks = X[:, int(name[1])], labels == name[3:]
        n, rows = np.bincount(codes), len(y)
        means = np.bincount(codes, marks) / n
        within = np.sum((marks - means[codes]) ** 2) / (rows - len(n))
        between = (n @ (means - marks.mean()) ** 2 - (len(n) - 1) * within) / (rows - n @ n / rows)
        z = n / (n + within / max(between, 1e-100))
        assert_allclose(found, (z * means + (1 - z) * (z @ means) / z.sum())[codes], rtol=1e-10)


@pytest.mark.end_to_end
@pytest.mark.parametrize(("rows", "size"), [(2000, 300), (2000, 3)])
def test_a_binary_target_gets_posterior_probabilities(rows, size):
    """The posterior is taken as normal in the logit, so the exact one is met only to half a point."""
    rng = np.random.default_rng(0)
    codes = rng.integers(0, size, rows)
    y = rng.logistic(size=rows) < np.linspace(-3, 0, size)[codes]
    successes, trials = np.bincount(codes, y, size + 1), np.bincount(codes, minlength=size + 1)
    grid = np.linspace(-12, 8, 2001)
    likelihood = np.exp(successes[:, None] * grid - trials[:, None] * np.logaddexp(0, grid))

    def joint(point):
        return likelihood * np.exp(-(((grid - point[0]) / np.exp(point[1])) ** 2) / 2 - point[1])

    best = optimize.minimize(lambda x: -np.log(joint(x).sum(axis=1)).sum(), [-1, 0], method="Nelder-Mead").x
    expected = joint(best) @ special.expit(grid) / joint(best).sum(axis=1)
    found = ShrinkageEncoder().fit(codes[:, None], y).transform(np.arange(size + 1)[:, None])
    assert_allclose(found[:, 0], expected, atol=0.005)


@pytest.mark.end_to_end
@pytest.mark.parametrize("is_binary", [False, True])
def test_a_joint_fit_credits_no_effect_to_a_proxy(is_binary):
    rng = np.random.default_rng(0)
    cause = rng.integers(0, 10, 3000)
    X = np.stack([cause, np.where(rng.random(3000) < 0.7, cause, rng.integers(0, 10, 3000))], axis=1)
    y = np.linspace(-2, 2, 10)[cause] + rng.logistic(size=3000)
    together, apart = (encoded(X, y > 0 if is_binary else y, joint=x).std(axis=0) for x in (True, False))
    assert together[1] < together[0] / 10 < apart[1] / 5


@either_way
def test_held_out_error_is_below_that_of_target_encoder(joint):
    X, y = crossed(4000, (400, 150))
    folds = model_selection.KFold(5)
    ours, peer = (
        make_pipeline(step, LinearRegression()).fit(X[:2000], y[:2000]).score(X[2000:], y[2000:])
        for step in (ShrinkageEncoder(joint=joint, cv=folds), TargetEncoder(cv=folds))
    )
    assert ours > peer


@either_way
def test_no_row_is_encoded_from_the_targets_of_its_fold(joint):
    X, y = crossed()
    X = np.column_stack([X, np.arange(len(y))])
    encoder = ShrinkageEncoder(joint=joint, cv=model_selection.KFold(3))
    before = encoder.fit_transform(X, y)
    assert_array_equal(encoder.transform(X), encoded(X, y, joint=joint))
    after = encoder.fit_transform(X, np.append(100 * y[:40], y[40:]))
    assert_array_equal(before[:40], after[:40])
    assert (before[40:] != after[40:]).all()


@pytest.mark.parametrize(
    "splitter",
    [
        model_selection.RepeatedKFold(n_splits=2, n_repeats=2, random_state=0),
        model_selection.ShuffleSplit(3, test_size=0.4, random_state=0),
        model_selection.TimeSeriesSplit(3),
        model_selection.GroupKFold(3),
    ],
    ids=lambda x: type(x).__name__,
)
def test_a_row_gets_the_mean_over_the_folds_that_hold_it_out(splitter):
    X, y = crossed()
    weight = 1.0 + np.arange(len(y)) % 3
    groups = X[:, 0] if isinstance(splitter, model_selection.GroupKFold) else None
    by_row = [[] for _ in y]
    for train, test in splitter.split(X, y, groups):
        fold = ShrinkageEncoder(joint=False).fit(X[train], y[train], weight[train])
        for row, values in zip(test, fold.transform(X[test]), strict=True):
            by_row[row].append(values)
    expected = [np.mean(x, axis=0) if x else [np.average(y, weights=weight)] * 2 for x in by_row]
    assert_allclose(ShrinkageEncoder(joint=False, cv=splitter).fit_transform(X, y, weight, groups), expected)


def test_a_pipeline_routes_weights_and_groups():
    X, y = crossed()
    extras = {"sample_weight": 1.0 + np.arange(len(y)) % 3, "groups": X[:, 0]}
    encoder = ShrinkageEncoder(joint=False, cv=model_selection.GroupKFold(3))
    expected = encoder.fit_transform(X, y, **extras)
    with sklearn.config_context(enable_metadata_routing=True):
        steps = make_pipeline(encoder.set_fit_request(sample_weight=True, groups=True), "passthrough")
        assert_array_equal(steps.fit_transform(X, y, **extras), expected)


@either_way
def test_a_row_without_weight_is_absent(joint):
    X, y = crossed()
    kept = X[:, 0] != 3
    expected = ShrinkageEncoder(joint=joint).fit(X[kept], y[kept]).transform(X)
    assert_allclose(encoded(X, y, 7.0 * kept, joint=joint), expected, atol=1e-6)
    folds = [(~kept, kept), (kept, ~kept)]
    found = ShrinkageEncoder(joint=joint, cv=folds).fit_transform(X, y, 1.0 * kept)
    assert_allclose(found, np.where(kept[:, None], y[kept].mean(), expected), atol=1e-6)


@either_way
@pytest.mark.parametrize(("scale", "shift"), [(1e8, 0), (1e-8, 0), (1, 1e9)])
def test_the_units_of_the_target_do_not_matter(joint, scale, shift):
    X, y = crossed()
    found = encoded(X, scale * y + shift, joint=joint, target_type="continuous")
    assert_allclose((found - shift) / scale, encoded(X, y, joint=joint), atol=1e-6)


@either_way
def test_constant_columns_and_ids_get_the_mean_and_twins_get_the_same(joint):
    X, y = crossed()
    found = encoded(np.column_stack([0 * y, X, np.arange(len(y)), 50 - X[:, 0]]), y, joint=joint)
    assert_allclose(found[:, [0, 3]], y.mean())
    assert_allclose(found[:, [1, 2, 4]], encoded(X, y, joint=joint)[:, [0, 1, 0]])


@either_way
def test_a_column_that_determines_the_target_gives_it(joint):
    X, _ = crossed()
    for y in X[:, 0] / 7, X[:, 0] > 4:
        assert_allclose(encoded(X[:, :1], y, joint=joint)[:, 0], y, atol=1e-12)


def test_columns_that_add_up_to_the_target_give_its_parts():
    X, _ = crossed()
    found = encoded(X, X @ [0.5, -0.25])
    assert_allclose(found - found[0], (X - X[0]) * [0.5, -0.25], atol=1e-6)


@either_way
@pytest.mark.parametrize(
    ("y", "expected"), [([2.5] * 120, 2.5), ([0.3, 0.1 + 0.2] * 60, 0.3), (["yes"] * 120, 0)]
)
def test_a_constant_target_gives_a_constant(joint, y, expected):
    assert_allclose(ShrinkageEncoder(joint=joint, cv=2).fit_transform(crossed()[0], y), expected)


@either_way
@pytest.mark.parametrize("rows", [2, 3, 5])
def test_tiny_folds_stay_within_the_targets_range(joint, rows):
    X, y = crossed(rows, (2, 3))
    found = ShrinkageEncoder(joint=joint, cv=model_selection.LeaveOneOut()).fit_transform(X, y)
    assert y.min() - 1e-12 <= found.min() <= found.max() <= y.max() + 1e-12


@pytest.mark.end_to_end
@pytest.mark.parametrize("weight", [1, 100])
def test_separated_classes_get_probabilities_on_the_right_side(weight):
    X = np.indices((5, 5)).reshape(2, -1).T
    encoder = ShrinkageEncoder().fit(X, X.sum(axis=1) > 4, weight)
    for found in encoder.encodings_:
        assert (np.diff([0, *found, 1]) > 0).all()


@pytest.mark.end_to_end
def test_more_columns_than_a_model_holds_are_fitted_in_parts():
    X, y = crossed(200, (3,) * 42)
    assert_array_equal(encoded(X, y), np.hstack([encoded(X[:, :21], y), encoded(X[:, 21:], y)]))


BIG, DAY = 2**60, datetime.date(2020, 1, 1)
COLUMNS = {
    "list": lambda: [["b"], ["a"], [None], [np.nan]],
    "floats": lambda: np.array([[2.0], [1], [np.nan], [np.nan]]),
    "mixed objects": lambda: np.array([["b"], [1], [pd.NA], [pd.NaT]], object),
    "pandas strings": lambda: pd.DataFrame({"x": ["b", "a", None, None]}),
    "pandas categories": lambda: pd.DataFrame({"x": pd.Categorical(["b", "a", None, None], [*"cba"])}),
    "pandas integers": lambda: pd.DataFrame({"x": pd.array([BIG + 1, BIG, None, None], "Int64")}),
    "Polars strings": lambda: pl.DataFrame({"x": ["b", "a", None, None]}),
    "Polars enum": lambda: pl.DataFrame({"x": ["b", "a", None, None]}, {"x": pl.Enum([*"cba"])}),
    "Polars categories": lambda: pl.DataFrame({"x": ["b", "a", None, None]}, {"x": pl.Categorical}),
    "Polars integers": lambda: pl.DataFrame({"x": [BIG + 1, BIG, None, None]}),
    "Polars floats": lambda: pl.DataFrame({"x": [2.0, 1.0, None, np.nan]}),
    "Polars truths": lambda: pl.DataFrame({"x": [True, False, None, None]}),
    "Polars dates": lambda: pl.DataFrame({"x": [DAY.replace(day=2), DAY, None, None]}),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_all_missing_values_are_one_level(kind):
    y = [0.5, 4.5, 9.0, 9.5]
    encoder, expected = (
        ShrinkageEncoder(joint=False).fit(COLUMNS[kind](), y),
        encoded([[1], [0], [2], [2]], y, joint=False),
    )
    assert_allclose(pickle.loads(pickle.dumps(encoder)).transform(COLUMNS[kind]()), expected)
    assert_allclose(encoder.encodings_[0], expected[[1, 0, 2], 0])
    assert encoder.categories_[0][-1] is None


def test_labels_match_across_types_and_new_ones_are_unseen():
    X, y = crossed()
    encoder = ShrinkageEncoder(joint=False).fit(pd.DataFrame(X, columns=["a", "b"]), y)
    found = encoder.transform(pl.DataFrame({"a": [3.0, 3.5, None], "b": None}))
    assert_array_equal(found[:, 0], [encoder.encodings_[0][3], *[encoder.unseen_[0]] * 2])
    assert_array_equal(found[:, 1], encoder.unseen_[1])


@pytest.mark.parametrize("library", [pd, pl], ids=lambda x: x.__name__)
def test_output_is_a_data_frame_on_request(library):
    X, y = crossed()
    table = pd.DataFrame(X, np.arange(len(y))[::-1], ["shop", "item"])
    encoder, y = ShrinkageEncoder(joint=False, random_state=0), np.digitize(y, [-1, 1])
    expected = encoder.fit_transform(table, y), encoder.transform(table)
    encoder.set_output(transform=library.__name__)
    for found, values in zip(
        (encoder.fit_transform(table, y), encoder.transform(table)), expected, strict=True
    ):
        assert isinstance(found, library.DataFrame)
        assert list(found.columns) == ["shop_0", "shop_1", "shop_2", "item_0", "item_1", "item_2"]
        assert library is pl or found.index.equals(table.index)
        assert_array_equal(found.to_numpy(), values)


def test_a_pickle_does_not_grow_with_the_rows():
    encoders = [ShrinkageEncoder(cv=2) for _ in range(2)]
    for encoder, rows in zip(encoders, (200, 2000), strict=True):
        encoder.fit_transform(*crossed(rows))
    assert len({len(pickle.dumps(encoder)) for encoder in encoders}) == 1


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"joint": "no"}, {}, "joint must be one of"),
        ({"target_type": "count"}, {}, "target_type must be one of"),
        ({"target_type": "binary"}, {"y": [0, 1, 2, 2]}, "y has 3 classes"),
        ({}, {"y": None}, "requires y"),
        ({}, {"y": [0.5, np.nan, 1, 2]}, "y contains NaN"),
        ({}, {"y": ["a", None, "b", "a"]}, "y has missing values"),
        ({}, {"y": ["a", np.nan, "b", "a"]}, "y has missing values"),
        ({}, {"y": [0.5, 1.5]}, "inconsistent numbers"),
        ({}, {"y": np.ones((4, 2))}, "1d array"),
        ({}, {"X": pl.DataFrame({"a": []}), "y": []}, "0 sample"),
        ({}, {"sample_weight": [1, -1, 1, 1]}, "sample_weight must be .*-1"),
        ({}, {"sample_weight": [1, 1]}, r"shape \(4,\)"),
        ({}, {"sample_weight": 0}, "every sample_weight is zero"),
        ({}, {"groups": [0, 0, 1, 1]}, "groups need a splitter"),
        ({"cv": [([0, 1, 2], [2, 3])]}, {}, "would leak"),
        ({"cv": iter([])}, {}, "no folds"),
    ],
)
def test_bad_input_is_named(options, changes, message):
    arguments = {"X": [[0], [0], [1], [1]], "y": [0.5, 1, 2, 4]} | changes
    with pytest.raises(ValueError, match=message):
        ShrinkageEncoder(**{"joint": False, "cv": 2} | options).fit_transform(**arguments)


def test_bad_labels_are_named():
    encoder = ShrinkageEncoder().fit(pl.DataFrame({"zip": [1, None]}), [0.5, 1.5])
    with pytest.raises(ValueError, match="'zip' held numbers in the fit, but now holds strings"):
        encoder.transform(pl.DataFrame({"zip": ["1", None]}))
    with pytest.raises(TypeError, match="in column 'tags'"):
        encoder.fit(pl.DataFrame({"tags": [[1], [2]]}), [0.5, 1.5])
    with pytest.raises(NotFittedError):
        encoder.transform([[1]])


@pytest.mark.parametrize("joint", [pytest.param(True, marks=pytest.mark.end_to_end), False])
def test_scikit_learns_estimator_checks(joint):
    check_estimator(ShrinkageEncoder(joint=joint), on_skip=None)


@pytest.mark.end_to_end
def test_only_the_encoder_imports_scikit_learn():
    script = "import sys, jaxbayes; jaxbayes.fit, jaxbayes.shrink; assert 'sklearn' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
