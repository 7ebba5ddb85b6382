"""What `shrink` takes from a data frame or a typed file, and what it gives back."""

import csv
import datetime
import pickle
import subprocess
import sys
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure

import jaxbayes as jb
from jaxbayes import cli, likelihoods
from jaxbayes import distributions as dist

SAVED = Path(__file__).parent / "saved"
# Their mean is 0 and their variance 5, so with se 1 each is shrunk by a fifth.
ESTIMATES = np.array([3.0, -1, 1, -3])
DOSES = [5, 1, 2, 5, 1, 2]
RESPONSES = np.array([1.0, 4, 20, 3, 6, 22])
DOSE_MEANS = [2, 5, 21] * 2


def rows(index=None, **columns):
    return pd.DataFrame({"estimate": ESTIMATES, "se": 1.0} | columns, index)


def shrunk(table, **options):
    return jb.shrink(table, "normal", method="ml", **options)


def assigned(frame, table, column="posterior_mean"):
    return frame.assign(new=table[column])["new"].to_numpy()


def written(tmp_path, name, out, *flags):
    arguments = ["fit", tmp_path / name, "--model", "normal", "--method", "ml", "--out", tmp_path / out]
    assert cli.main([*map(str, arguments), *flags]) == 0
    return tmp_path / out


INDEXES = {
    "sorted": pd.Index([2, 0, 3, 1]),
    "filtered": pd.RangeIndex(1, 9, 2),
    "named": pd.Index([40, 10, 30, 20], name="id"),
    "repeated": pd.Index([1, 0, 1, 0]),
    "text": pd.Index([*"dbca"]),
    "dates": pd.date_range("2020", periods=4, tz="Asia/Kolkata", name="day")[::-1],
    "levels": pd.MultiIndex.from_arrays([[*"bbaa"], [2, 1, 2, 1]], names=["site", None]),
    "categories": pd.CategoricalIndex([*"dbca"], name="id"),
}


@pytest.mark.parametrize("group", [{}, {"group": [3, 2, 1, 0]}], ids=["no group", "group"])
@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_a_result_keeps_the_index_of_its_rows(index, group):
    frame = rows(index, **group)
    result = shrunk(frame)
    for table in (result.table, result.apply(frame)):
        pd.testing.assert_index_equal(table.index, index)
        np.testing.assert_allclose(assigned(frame, table), 0.8 * ESTIMATES)
        assert table.reset_index()["group"].tolist() == table["group"].tolist()
    if index.is_unique:
        predicted = shrunk(frame, predict=True).table
        np.testing.assert_allclose(assigned(frame, predicted), 0.8 * ESTIMATES)
        assert predicted["group"].iloc[-1] == "(new)"


@pytest.mark.parametrize("index", [[7, 5, 3, 1, 0, 2, 4, 6, 8], [0, 1, 2, 3, 4, 5, 6, 7, 7]])
def test_slices_and_blank_rows_stay_on_their_rows(index):
    estimate = np.append(np.column_stack([ESTIMATES, ESTIMATES + 10]), np.nan)
    frame = pd.DataFrame({"metric": [*"abababab", None], "estimate": estimate, "se": 0 * estimate + 1}, index)
    result = shrunk(frame, by="metric")
    centres = np.resize([0, 10], 9)
    np.testing.assert_allclose(assigned(frame, result.table), centres + 0.8 * (estimate - centres))
    assert len(jb.plot(*result, "intervals", figure=Figure()).axes) == 2


def test_a_row_with_only_an_unused_value_is_not_blank():
    frame = pd.concat([rows(tags=[[1]] * 4), pd.DataFrame({"tags": [[2], None]})], ignore_index=True)
    assert shrunk(frame).table["status"].to_dict() == dict(enumerate(["ok"] * 4 + ["no_data"]))


def test_an_index_names_the_rows_and_can_play_a_role():
    assert shrunk(rows(INDEXES["named"])).table["group"].tolist() == [40, 10, 30, 20]
    frame = rows(INDEXES["named"])
    table = shrunk(frame, columns={"group": "id"}).table
    np.testing.assert_allclose(assigned(frame, table), 0.8 * ESTIMATES)
    assert frame.merge(table.reset_index(), on="id")["raw"].tolist() == ESTIMATES.tolist()
    assert table.groupby("id")["raw"].sum()[10] == -1


@pytest.mark.parametrize("index", [[5, 3, 1, 0, 2], [1, 1, 0, 0, 1]])
def test_rows_of_a_vector_model_keep_their_index(index):
    saved = jb.load(SAVED / "multinomial.json")
    saved.document["fit"] |= {"components": ["7", "8", "9"][: 2 + (5 in index)]}
    size = len(saved.document["fit"]["components"])
    saved.document["fit"]["prior"] |= {"centre": [1 / size] * size, "dispersion": 1 / size}
    frame = pd.DataFrame(
        {"population": [*"ababa"], "allele": [8, 7, 7, 8, 9], "count": [1, 2, 3, 4, 5]}, index
    )
    frame = frame[frame["allele"] < 7 + size]
    expected = (frame["count"] + 1) / (frame.groupby("population")["count"].transform("sum") + size)
    np.testing.assert_allclose(assigned(frame, saved.apply(frame)), expected)


def test_a_history_leaves_the_new_rows_their_index():
    saved = jb.load(SAVED / "credibility.json")
    names = saved.document["settings"]["columns"]
    past = pd.DataFrame({names["group"]: [1, 2, 1], names["value"]: [10.0, 20, 30], names["weight"]: 1})
    new = past[:2][::-1]
    assert saved.apply(new, history=past)["raw"].to_dict() == {1: 20, 0: 50 / 3}
    assert saved.apply(past)["raw"].to_dict() == {1: 20, 2: 20}


@pytest.mark.parametrize("labels", [[*"bab"], [2, 1, 2], pd.Categorical([2, 1, 2]), [2.0, 1.0, 2.0]])
def test_pooled_rows_are_indexed_by_their_labels(labels):
    frame = pd.DataFrame({"group": labels, "estimate": [3.0, 0, 3], "se": 1.0})
    table = shrunk(frame).table
    assert table.index.tolist() == table["group"].tolist() == list(labels[:2])
    assert table.loc[labels[1], "raw"] == 0
    assert frame["group"].map(table["raw"]).tolist() == [3, 0, 3]
    assert frame.merge(table, on="group")["raw"].tolist() == [3, 0, 3]
    assert table.loc[frame["group"], "raw"].tolist() == [3, 0, 3]
    assert table.reset_index().groupby("group")["raw"].sum().to_dict() == table["raw"].to_dict()
    assert pickle.loads(pickle.dumps(table)).equals(table)
    assert assigned(frame.set_index("group"), table, "raw").tolist() == [3, 0, 3]
    assert assigned(frame.set_index("group"), shrunk(frame.set_index("group")).table, "raw").tolist() == [
        3,
        0,
        3,
    ]


@pytest.mark.parametrize(
    ("labels", "index"),
    [
        ([2, 1, 2], None),
        ([2, 1, 2], pd.Index([1, 2, 3], name="id")),
        ([*"bab"], [*"abc"]),
        (pd.to_datetime(["2020-01-01", "2020-02-01", "2020-01-01"]), pd.date_range("2020", periods=3)),
    ],
)
def test_pooled_labels_are_not_mistaken_for_the_rows_index(labels, index):
    frame = pd.DataFrame({"group": labels, "estimate": [3.0, 0, 3], "se": 1.0}, index)
    table = shrunk(frame).table
    for column in (table["raw"], table.sort_values("raw").copy()["raw"].round(2)):
        with pytest.raises(TypeError, match="indexed by the labels of pooled groups"):
            frame["new"] = column


def test_pooled_slices_are_indexed_by_both_labels():
    frame = pd.concat([rows(group=[1, 2, 3, 4], m="a"), rows(group=[1, 2, 3, 4], m="a")], ignore_index=True)
    table = shrunk(frame, by="m", predict=True).table
    assert table.index.tolist() == [("a", label) for label in (1, 2, 3, 4, "(new)")]
    assert frame.join(table["raw"], on=["m", "group"])["raw"].tolist() == frame["estimate"].tolist()


def test_an_index_in_parquet_names_the_rows(tmp_path):
    for index, names in [
        (INDEXES["named"], ["id"]),
        (INDEXES["filtered"].rename("id"), ["id"]),
        (INDEXES["text"], ["group"]),
        (INDEXES["dates"], ["day"]),
        (INDEXES["levels"], ["site", "level_1"]),
    ]:
        rows(index).to_parquet(tmp_path / "a.parquet")
        from_file = pl.read_parquet(written(tmp_path, "a.parquet", "b.parquet"))
        for table in (from_file, pl.DataFrame(shrunk(pa.table(rows(index))).table)):
            assert table.columns[: len(names) + 1] == [*names, "raw"]
            assert table[names].rows() == list(index.to_frame().itertuples(index=False))
    predicted = pl.read_csv(written(tmp_path, "a.parquet", "b.csv", "--predict"))
    assert predicted["level_1"].to_list() == [*"2121", "(new)"]


CATEGORIES = {
    "pandas": lambda x: pd.DataFrame(x | {"dose": pd.Categorical(DOSES)}),
    "pandas text": lambda x: pd.DataFrame(x | {"dose": pd.Categorical(map(str, DOSES))}),
    "pandas bands": lambda x: pd.DataFrame(x | {"dose": pd.cut(DOSES, [0, 1, 2, 5])}),
    "polars": lambda x: pl.DataFrame(x | {"dose": pl.Series(map(str, DOSES), dtype=pl.Enum([*"125"]))}),
    "arrow": lambda x: pa.table(x | {"dose": pa.array(DOSES).dictionary_encode()}),
}


@pytest.mark.parametrize("build", CATEGORIES.values(), ids=CATEGORIES)
def test_a_categorical_covariate_has_a_mean_for_each_level(build):
    table = build({"estimate": RESPONSES, "se": np.full(6, 0.5)})
    result = shrunk(table, covariates="Dose")
    np.testing.assert_allclose(result.table["prior_mean"], DOSE_MEANS)
    np.testing.assert_allclose(result.apply(table)["prior_mean"], DOSE_MEANS)
    for known in (build({}), {"dose": table["dose"]}, table["dose"]):
        fit = jb.fit(likelihoods.Normal(RESPONSES, 0.5), dist.Normal, method="ml", covariates=known)
        np.testing.assert_allclose(fit.coefficients, [2, 3, 19])


def test_a_categorical_in_parquet_stays_categorical(tmp_path):
    CATEGORIES["pandas"]({"estimate": RESPONSES, "se": 0.5}).to_parquet(tmp_path / "a.parquet")
    result = pl.read_csv(written(tmp_path, "a.parquet", "a.csv", "--covariate", "dose"))
    np.testing.assert_allclose(result["prior_mean"], DOSE_MEANS)


def test_a_categorical_is_refused_where_it_cannot_be_one_or_has_a_gap():
    with pytest.raises(ValueError, match="column 'dose' is categorical"):
        jb.shrink(CATEGORIES["pandas"]({"group": 1, "value": RESPONSES}), "credibility", covariates="dose")
    for column in (
        pd.Categorical([1, None, 2]),
        pa.chunked_array([pa.array([1, None, 2]).dictionary_encode()]),
    ):
        with pytest.raises(ValueError, match="covariate x holds labels, but row 1 has none"):
            jb.fit(likelihoods.Normal([1, 2, 3], 1), dist.Normal, covariates={"x": column})


class Unreadable:
    def __str__(self):
        raise AssertionError("an unused column was converted")


def test_unused_columns_of_any_type_are_left_alone():
    frame = rows(
        seconds=np.arange(4).astype("datetime64[s]"),
        bands=pd.interval_range(0, 4),
        lists=[[1], ["a"], {}, (2, "b")],
        objects=[Unreadable(), "a", None, 1j],
        complex=1j,
        sparse=pd.arrays.SparseArray([0, 0, 1, 0]),
    )
    table = pa.table(rows()).append_column("span", pa.array([(1, 2, 3)] * 4, pa.month_day_nano_interval()))
    for given in (frame, table):
        np.testing.assert_allclose(shrunk(given).table["posterior_mean"], 0.8 * ESTIMATES)


@pytest.mark.parametrize("size", [2, 50_000])
def test_a_total_is_still_found_in_an_unused_column(size):
    frame = pd.DataFrame({"id": np.arange(size).astype(object), "count": 11, "exposure": 47})
    frame.loc[size] = ["Total", 11 * size, 47 * size]
    with pytest.raises(ValueError, match=f"row {size + 1} is the total"):
        jb.shrink(frame, "poisson")


def test_a_subtotal_is_found_in_the_middle_of_a_long_column():
    frame = pd.DataFrame({"note": ["x"] * 50_000, "count": 11, "exposure": 47}).astype({"note": object})
    frame.loc[25_000] = ["Total", 11 * 25_000, 47 * 25_000]
    with pytest.raises(ValueError, match="row 25001 is the total"):
        jb.shrink(frame, "poisson")


def test_a_stream_of_arrow_batches_is_a_table():
    table = shrunk(pa.table(rows()).to_reader(2)).table
    np.testing.assert_allclose(table["posterior_mean"], 0.8 * ESTIMATES)


@pytest.mark.parametrize("kept", [[None, "x", "y", "z"], ["x", None, "y", "z"]])
def test_a_gap_in_a_kept_column_disagrees_with_a_value(kept):
    with pytest.raises(ValueError, match=r"row 2, column 'kept': .* differs"):
        shrunk(rows(group=[*"aabc"], kept=kept, se=3), keep="kept")


def test_a_history_needs_no_kept_column():
    past = rows(group=[*"abcd"])
    table = shrunk(past).apply(past.assign(kept=[1, 2, None, 4], se=2), history=past, keep="kept")
    np.testing.assert_array_equal(table["kept"], [1, 2, np.nan, 4])


@pytest.mark.end_to_end
def test_pandas_needs_no_pyarrow():
    script = """
import sys
sys.modules["pyarrow"] = None
import pandas as pd, jaxbayes as jb
rows = pd.DataFrame({"group": [*"aab"], "estimate": pd.array([1, 1, 5]), "se": 1})
rows["n"] = pd.Categorical([1, 1, 2])
assert jb.shrink(rows, "normal", method="ml", keep="n").table["n"].to_dict() == {"a": 1, "b": 2}
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize(
    "kind", [lambda x: pd.DataFrame(x, copy=False), pl.DataFrame, pl.LazyFrame, pa.table]
)
def test_a_result_does_not_follow_later_edits(kind):
    arrays = {"id": np.arange(4), "estimate": ESTIMATES.copy(), "se": np.ones(4), "size": np.arange(4.0)}
    columns = {"group": "id"}
    result = shrunk(kind(arrays), columns=columns, keep="size")
    for array in arrays.values():
        array[:] = 100
    columns["se"] = "size"
    table = result.table.collect() if kind is pl.LazyFrame else result.table
    np.testing.assert_array_equal([table["id"], table["size"], table["raw"]], [range(4), range(4), ESTIMATES])
    np.testing.assert_allclose(result.fit.posterior().mean, 0.8 * ESTIMATES)
    assert result.summary == shrunk(rows(id=range(4)), columns={"group": "id"}).summary
    assert result.document["settings"]["columns"] == {"group": "id", "estimate": "estimate", "se": "se"}


@pytest.mark.parametrize("kind", [pd.Series, pl.Series])
def test_mixed_objects_keep_their_values(kind):
    def table(values):
        if kind is pd.Series:
            return rows(estimate=pd.Series(values, dtype=object))
        return pl.DataFrame({"estimate": pl.Series(values, dtype=pl.Object), "se": 1})

    for values in ([np.int64(1), 2.7, None, -3.9], [True, Decimal("2.7"), np.nan, Fraction(-39, 10)]):
        np.testing.assert_array_equal(shrunk(table(values)).table["raw"].to_numpy(), [1, 2.7, np.nan, -3.9])
    with pytest.raises(ValueError, match="row 3, column 'estimate': 'two' is not a number"):
        shrunk(table([1, 2.7, "two", 4]))


def test_editing_a_pandas_result_changes_neither_its_input_nor_its_fit():
    frame = rows(size=np.arange(4.0))
    result = shrunk(frame, keep="size")
    result.table.loc[0, ["raw", "size"]] = 100
    assert (frame["size"][0], result.fit.data.estimate[0]) == (0, ESTIMATES[0])


def test_a_word_in_a_covariate_is_named():
    known = {"x": pd.Series([1, 2.5, "three"])}
    with pytest.raises(ValueError, match="covariate x holds numbers, but row 2 has 'three'"):
        jb.fit(likelihoods.Normal([1, 2, 3], 1), dist.Normal, covariates=known)


LONG = 1234567890123456789
TYPED = {
    "long": pd.array([LONG, LONG + 1, LONG + 2, LONG + 3], "Int64"),
    "huge": pd.Series([10**40 + k for k in range(4)]),
    "decimal": [Decimal(x) for x in ("0.10", "1", "1.000000000000000000001", "7")],
    "date": [datetime.date(2020, 1, day) for day in (4, 3, 2, 1)],
    "seconds": np.arange(4).astype("datetime64[s]"),
    "instant": pd.to_datetime([4, 3, 2, 1], utc=True).tz_convert("Europe/Paris"),
    "period": pd.period_range("2020-01", periods=4, freq="M"),
    "band": pd.cut([1, 2, 3, 4], 4),
    "uuid": [uuid.UUID(int=k) for k in range(4)],
    "code": pd.Categorical(["250.1", "250.10", "007", "7"]),
    "arrow": pd.array([LONG, LONG + 1, 1, 2], "int64[pyarrow]"),
}


@pytest.mark.parametrize("name", TYPED)
def test_labels_and_kept_values_come_back_to_pandas_as_they_were(name):
    frame = rows(group=TYPED[name], kept=TYPED[name])
    frame["kept"] = frame["kept"].where(frame.index != 1)
    table = shrunk(frame, keep="kept").table
    pd.testing.assert_frame_equal(table[["group", "kept"]], frame[["group", "kept"]], check_exact=True)
    pooled = shrunk(pd.concat([frame, frame]), keep="kept").table.reset_index(drop=True)
    pd.testing.assert_frame_equal(pooled[["group", "kept"]], frame[["group", "kept"]], check_exact=True)


def test_a_predicted_row_rounds_no_kept_integer():
    table = shrunk(rows(kept=LONG + np.arange(4)), keep="kept", predict=True).table
    assert table["kept"].tolist() == [LONG, LONG + 1, LONG + 2, LONG + 3, pd.NA]


def test_kept_values_survive_in_a_workbook(tmp_path):
    kept = {
        "codes": ["250.1", "250.10", "3", "4"],
        "more codes": ["250.10", "401.9", "3.5", "4.5"],
        "versions": ["1", "1.0", "2", "3"],
        "digits": ["0.12345678901234567891", "0.5", "1", "2"],
        "long": [str(LONG), "1", "2", "3"],
        "floats": [0.1 + 0.2, 0.3, 1.0, 2.0],
        "prices": [Decimal(x) for x in ("2.50", "3.25", "1.00", "0.10")],
    }
    pl.DataFrame(kept | {"estimate": ESTIMATES, "se": 1.0}).write_parquet(tmp_path / "a.parquet")
    path = written(tmp_path, "a.parquet", "a.xlsx", *(f"--keep={name}" for name in kept))
    cells = {column[0].value: column[1:] for column in openpyxl.load_workbook(path).active.columns}
    assert {name: [x.value for x in cells[name]] for name in kept} == kept | {"prices": [2.5, 3.25, 1, 0.1]}
    assert cells["prices"][0].number_format == "0.00"


@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(["=1+1", "@a", "-5", "b"]), pl.Binary])
@pytest.mark.parametrize(("suffix", "separator"), [("csv", ","), ("tsv", "\t")])
def test_a_formula_gets_its_apostrophe_whatever_its_type(tmp_path, dtype, suffix, separator):
    labels = pl.Series(["=1+1", "@a", "-5", "b"]).cast(dtype)
    table = pl.DataFrame({"group": labels, "+kept": labels, "estimate": ESTIMATES, "se": 1.0})
    table.write_parquet(tmp_path / "a.parquet")
    text = written(tmp_path, "a.parquet", f"a.{suffix}", "--keep", "+kept").read_text()
    found = [(row["group"], row["'+kept"]) for row in csv.DictReader(text.splitlines(), delimiter=separator)]
    assert found == [(x, x) for x in ("'=1+1", "'@a", "-5", "b")]
