"""A column changes the model only when it was meant to."""

import itertools
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import jaxbayes as jb
from jaxbayes.tables.input import files
from jaxbayes.tables.input.columns import Table
from jaxbayes.tables.models.catalogue import checked_settings
from jaxbayes.tables.roles.assign import assign_roles

SAVED = Path(__file__).parent / "saved"
ROWS = pl.DataFrame({"group": [*"abc"], "estimate": [-3.0, 0, 3], "se": 1.0})
SHRUNK = [-2.5, 0, 2.5]  # the prior's variance is 6 - 1
CELLS = pl.DataFrame(
    list(itertools.product(range(4), "abcd", "wxyz")), ["District", "Group", "Age"], orient="row"
).with_columns(Claims=np.arange(64) % 7, Holders=np.arange(64) + 20)
COUNTS = {"count": "Claims", "exposure": "Holders"}


def roles(table, model="normal", **options):
    return assign_roles(Table(table.columns, table), checked_settings({"model": model, **options}))


@pytest.mark.parametrize(("role", "name"), [("frequency", "Frequency"), ("df", "df")])
def test_a_name_with_other_meanings_is_asked_about(role, name):
    table = ROWS.with_columns(pl.Series(name, [5, 6, 7]))
    with pytest.raises(
        ValueError, match=f'use columns={{"{role}": "{name}"}}; .* columns={{"{role}": None}}'
    ):
        jb.shrink(table, "normal", method="ml")
    assert roles(table, columns={role: name}).frame[role].to_list() == [5, 6, 7]
    for empty in (None, np.nan, " ", "NA"):
        assert role not in roles(ROWS.with_columns(pl.lit(empty).alias(name))).frame.columns
    assert role not in roles(table, columns={"se": name}).frame.columns


@pytest.mark.parametrize("off", [None, "", "none", "as documented"])
def test_roles_stay_off_in_a_saved_fit(off, tmp_path):
    table = ROWS.with_columns(group=pl.lit("a"), frequency=pl.Series([5, 6, 7]), df=3)
    columns = dict.fromkeys(("group", "frequency", "df"), off)
    if off == "as documented":
        columns = {"group": None, "frequency": 1, "df": np.inf}
    result = jb.shrink(table, "normal", method="ml", columns=columns)
    jb.save(result, tmp_path / "a.json")
    for found in (result.table, jb.load(tmp_path / "a.json").apply(table)):
        np.testing.assert_allclose(found["posterior_mean"], SHRUNK, atol=1e-12)


def test_the_command_line_and_a_config_switch_roles_off(command, tmp_path):
    ROWS.with_columns(group=pl.lit("a"), frequency=2, df=3).rename({"se": "SE"}).write_csv(tmp_path / "a.csv")
    (tmp_path / "a.toml").write_text('data = "a.csv"\nmodel = "normal"\nmethod = "ml"\ncolumns = {df = ""}')
    flags = ["--config", tmp_path / "a.toml", "--column", "group=", "--column", "frequency=none"]
    result, summary = command("fit", *flags)
    np.testing.assert_allclose(result["posterior_mean"], SHRUNK, atol=1e-12)
    assert "Taken by name   estimate, 'SE' as se\n" in summary
    assert "cannot do without se" in command("fit", *flags, "--column", "se=")[1]


def test_new_rows_are_asked_about_a_frequency_and_their_history_is_not():
    saved, rows = (
        jb.load(SAVED / "normal.json"),
        ROWS.rename({"group": "trial", "estimate": "log_risk_ratio"}),
    )
    with pytest.raises(ValueError, match="column 'frequency' is ambiguous"):
        saved.apply(rows.with_columns(frequency=2))
    assert_frame_equal(
        saved.apply(rows, history=rows.with_columns(frequency=2)), saved.apply(rows, history=rows)
    )


def test_a_column_called_none_can_be_named():
    assert roles(ROWS.with_columns(none=2), columns={"frequency": "none"}).names["frequency"] == "none"


def test_weights_and_tariffs_can_be_off():
    rows = pl.DataFrame({"group": [*"aabb"], "value": [0.0, 2, 6, 8], "weight": [1, 9, 2, 5], "tariff": 3})
    off = {"weight": None, "tariff": "none"}
    result = jb.shrink(rows, "credibility", columns=off)
    for found in (result.table, result.apply(rows), result.apply(rows, columns=off)):
        np.testing.assert_allclose(found["posterior_mean"], 4 + 17 / 18 * np.array([-3, 3]))
    with pytest.raises(ValueError, match="the saved fit had a weight"):
        jb.load(SAVED / "credibility.json").apply(rows, columns={"weight": None})
    with pytest.raises(ValueError, match="cannot do without group"):
        roles(rows, "credibility", columns={"group": None})


def test_covariances_can_be_off_together():
    table = ROWS.with_columns(outcome=1, cov_age=3, cov_sex=1)
    assert {*roles(table, "multivariate", columns={"cov_*": None}).names} == {
        "group",
        "outcome",
        "estimate",
        "se",
    }


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        (CELLS, COUNTS),
        (CELLS.rename(str.lower), COUNTS),
        (CELLS.rename({"Group": "group", "Claims": "count", "Holders": "exposure"}), {}),
        (CELLS.select("Group", "Age", count="Claims", exposure="Holders"), {}),
        (CELLS.select("Claims", "Holders", group="Group", cell=pl.int_range(64)), COUNTS),
    ],
)
def test_one_factor_of_a_rating_table_pools_nothing_unasked(table, columns):
    with pytest.raises(ValueError, match=r"row 2, column '.roup': 'a' repeats.* columns={.group.: None}"):
        jb.shrink(table, "poisson", columns=columns)
    for name, count in (("group", 4), (None, 64)):
        assert roles(table, "poisson", columns=columns | {"group": name}).frame["group"].n_unique() == count


@pytest.mark.parametrize(
    "table",
    [
        CELLS.drop("District", "Age"),
        CELLS.drop("Age").rename({"Group": "group"}),
        CELLS.select("Group", "Claims", "Holders", Year=pl.int_range(64), Rate=pl.col("Claims") / 9),
        CELLS.select("Group", "Claims", "Holders", Name=pl.col("Group").str.to_uppercase()),
        CELLS.select("Age", group="Group", count="Claims", exposure="Holders", person=pl.int_range(64)),
        pl.concat([CELLS] * 2).rename({"Group": "group", "Claims": "count", "Holders": "exposure"}),
    ],
)
def test_a_real_group_column_needs_no_option(table):
    columns = COUNTS if "Claims" in table.columns else {}
    assert roles(table, "poisson", columns=columns).frame["group"].n_unique() == 4


@pytest.mark.parametrize("options", [{}, {"by": "metric"}, {"columns": {"group": "group"}}])
def test_rows_that_disagree_are_not_pooled(options):
    table = pl.concat([ROWS, ROWS[1].with_columns(estimate=10.0)]).with_columns(metric=1)
    message = r"row 2, column 'group': the rows of 'b' disagree .*Q = 50 on 1 df.* columns={.group.: None}"
    with pytest.raises(ValueError, match=message):
        jb.shrink(table, "normal", **options)
    assert roles(table.with_columns(metric=np.arange(4) // 2), by="metric").frame.height == 4


def test_a_million_sound_groups_pass_and_a_spread_within_them_does_not():
    rng, size = np.random.default_rng(0), 10**6
    se, group = rng.uniform(0.1, 2, 2 * size), np.arange(2 * size) // 2
    noise, truth = se * rng.normal(size=2 * size), 1e9 + rng.normal(size=size)[group]
    table = pl.DataFrame({"group": group, "estimate": truth + noise, "se": se})
    assert roles(table).frame.height == 2 * size
    mild = table[:400].with_columns(se=1, estimate=np.tile([0, 3], 200))
    with pytest.raises(ValueError, match=r"and of other labels, disagree .*Q = 900 on 200 df"):
        roles(mild)


@pytest.mark.parametrize("size", [2, 3, 99])
def test_disagreement_is_found_across_batches_and_with_a_history(command, tmp_path, monkeypatch, size):
    monkeypatch.setattr(files, "BATCH_ROWS", size)
    rows = pl.DataFrame({"trial": [*"abaca"], "log_risk_ratio": [-5.0, 0, 5, 0, 0], "se": 1.0})
    for name, table in {"all": rows, "new": rows[:2], "past": rows[2:], "other": rows[1]}.items():
        table.write_csv(tmp_path / f"{name}.csv")
    monkeypatch.chdir(tmp_path)
    for flags in (["all.csv"], ["new.csv", "--history", "past.csv"]):
        assert "(Q = 50 on 2 df)" in command("apply", SAVED / "normal.json", *flags)[1]
    assert command("apply", SAVED / "normal.json", "other.csv", "--history", "all.csv")[0].height == 1
    with pytest.raises(ValueError, match="Q = 50 on 2 df"):
        jb.load(SAVED / "normal.json").apply(rows[:2], history=rows[2:])
