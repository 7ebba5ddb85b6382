"""Labels find their history and their saved fit, whatever their types."""

import copy
import datetime
import decimal
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import jaxbayes as jb
from jaxbayes.tables.input import files
from jaxbayes.tables.pipeline.saved import SavedTableFit

SAVED = Path(__file__).parent / "saved"
DAYS = pl.Series([datetime.date(2020, 1, day) for day in (1, 2, 3)])
NOONS = DAYS.cast(pl.Datetime("ms")) + datetime.timedelta(hours=12)
UTC = NOONS.dt.replace_time_zone("UTC")


@pytest.fixture(params=["frames", "files"])
def exposures(request, command, tmp_path, monkeypatch):
    """Each new row has exposure 1, and the history's have 10, 20, 40."""
    monkeypatch.setattr(files, "BATCH_ROWS", 2)

    def run(new, past):
        new = pl.DataFrame({"pump": new, "failures": 1, "thousand_hours": 1})
        past = pl.DataFrame({"pump": past, "failures": 1, "thousand_hours": [10, 20, 40]})
        if request.param == "frames":
            result = jb.load(SAVED / "poisson.json").apply(new, history=past)
            assert result["pump"].equals(new["pump"], check_dtypes=True)
            return result["weight"].to_list()
        paths = []
        for name, table in (("new", new), ("past", past)):
            suffix = "csv" if table["pump"].dtype == pl.String else "parquet"
            paths.append(tmp_path / f"{name}.{suffix}")
            getattr(table, f"write_{suffix}")(paths[-1])
        result, printed = command("apply", SAVED / "poisson.json", paths[0], "--history", paths[1])
        if result is None:
            raise ValueError(printed)
        departed = (result["weight"] == 1).sum()
        assert (f"{departed} of the history's groups have no new rows" in printed) == (departed > 0)
        return result["weight"].to_list()

    return run


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([1.0, 2.5, 1e16], ["1", "2.50", "10000000000000000"]),
        ([1.0, 2.0, 3.0], ["1.0", "2.0", "3.0"]),
        ([1, 2, 3], ["1.0", "2", "3.00"]),
        ([1, 2, 3], [1.0, 2.0, 3.0]),
        ([1, 2, 3], [decimal.Decimal(f"{x}.00") for x in "123"]),
        (["1", "2", "3"], ["1.0", "2.0", "3.0"]),
        (pl.Series([*"abc"], dtype=pl.Categorical), [*"abc"]),
        (DAYS, DAYS.cast(pl.String)),
        (DAYS, DAYS.cast(pl.Datetime("ns"))),
        (DAYS.cast(pl.Datetime), DAYS.cast(pl.String)),
        (DAYS.dt.to_string("%FT00:00:00"), DAYS.cast(pl.String)),
        (NOONS, NOONS.dt.to_string("%F %H:%M")),
        (UTC.dt.convert_time_zone("Asia/Tokyo"), UTC.dt.to_string("%FT%TZ")),
    ],
)
def test_a_label_matches_its_history_in_another_type(exposures, one, other):
    assert exposures(one, other) == exposures(other, one) == [11, 21, 41]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([7, 8, 9], ["007", "8", "x"]),
        ([1, 2, 3], [1.5, 2.0, 3.25]),
        (["7", "8", "1.1"], ["7.0", "8", "1.10"]),
        ([2**53 + 1, 2, 3], [2.0**53, 2.0, 4.0]),
        ([1.0, 250.1, 3.0], ["250.10", "250.1", "4"]),
        (DAYS, pl.Series([NOONS[0], datetime.datetime(2020, 1, 2), NOONS[2]])),
    ],
)
def test_labels_that_differ_stay_apart(exposures, one, other):
    assert exposures(one, other) == exposures(other, one) == [1, 21, 1]


def test_dates_in_a_local_form_are_refused(exposures):
    with pytest.raises(ValueError, match=r"of the history, column 'pump'.*write '01/01/2020' as YYYY-MM-DD"):
        exposures(DAYS, DAYS.dt.to_string("%d/%m/%Y"))


@pytest.mark.parametrize("count", [2, 40], ids=["in turn", "together"])
@pytest.mark.parametrize(("saved", "kind"), [("{}", pl.Float64), ("{}.0", pl.Int64), ("{}.0", pl.String)])
def test_slices_find_their_fit_and_their_history(count, saved, kind):
    document = copy.deepcopy(jb.load(SAVED / "by.json").document)
    fit, k = document["fits"]["Public"], np.arange(count)
    document["fits"] = {
        saved.format(x): fit | {"prior": fit["prior"] | {"loc": int(x), "scale": 1}} for x in k
    }
    rows = pl.DataFrame({"sector": k, "school": 1, "gap": 1.0, "se": 1.0})
    result = SavedTableFit(document).apply(rows.cast({"sector": kind}), history=rows.cast(pl.Float32))
    np.testing.assert_allclose(result["posterior_mean"], (k + 2) / 3)


def test_parents_are_found_in_another_type():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(12), 3)
    value = groups // 3 * 4.0 + rng.normal(size=12)[groups] + rng.normal(size=36)
    rows = pl.DataFrame({"region": groups // 3 * 1.0, "group": groups % 3, "value": value})
    result = jb.shrink(rows, "credibility", nest="region")
    new = rows.unique(["region", "group"], maintain_order=True).with_columns(
        pl.col("region").cast(int).cast(str), value=np.nan
    )
    np.testing.assert_allclose(
        result.apply(new, history=rows)["posterior_mean"], result.table["posterior_mean"]
    )


@pytest.mark.parametrize("name", ["multinomial", "multivariate"])
def test_components_are_found_in_another_type(name):
    document = json.loads((SAVED / f"{name}.json").read_text())
    size = len(document["fit"]["components"])
    document["fit"]["components"] = [f"{x}.0" for x in range(size)]
    document["settings"]["columns"] = {}
    rows = pl.DataFrame({"group": "a", "category": [1, 0], "count": [3, 1], "estimate": [0.1, 0.4]})
    rows = rows.with_columns(outcome="category", cov_1=np.array([0.2, 0]), cov_0=np.array([0, 0.1]))
    columns = {"cov_0": "cov_0", "cov_1": "cov_1"} if name == "multivariate" else {}
    for kind in (pl.Int64, pl.String):
        typed = rows.cast({"category": kind, "outcome": kind})
        result = SavedTableFit(document).apply(typed, columns=columns)
        assert result["raw"][:2].to_list() == ([0.4, 0.1] if columns else [0.25, 0.75])


def test_levels_of_a_covariate_are_found_in_another_type():
    rows = pl.DataFrame({"group": [*"abcdef"], "estimate": [1.0, 3, 2, 9, 7, 11], "se": 1.0})
    rows = rows.with_columns(zone=np.repeat([1.0, 2.0], 3))
    result = jb.shrink(rows, "normal", method="ml", categorical="zone")
    whole = rows.cast({"zone": pl.Int64})
    assert_frame_equal(result.apply(whole), result.table)
    assert_frame_equal(result.apply(whole.with_columns(estimate=np.nan), history=rows), result.table)
