"""Files as people save them, and runs that are cut short."""

import bz2
import gzip
import inspect
import lzma
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import jaxbayes as jb
from jaxbayes import cli

FILES = Path(__file__).parent / "files"
CLEAN = "group,successes,trials\na,3,40\nb,20,45\nc,9,30\nd,1,25\n"
TABLE = pl.read_csv(CLEAN.encode())
FIT = ["--model", "binomial", "--method", "ml"]
EXPECTED = jb.shrink(TABLE, "binomial", method="ml").table


@pytest.mark.parametrize(("suffix", "library"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_compressed_text(command, tmp_path, suffix, library):
    (path := tmp_path / f"a.csv{suffix}").write_bytes(packed := library.compress(CLEAN.encode()))
    assert_frame_equal(command("fit", path, *FIT)[0], EXPECTED)
    for damaged in (packed[:-12], CLEAN.encode()):
        path.write_bytes(damaged)
        assert f"cannot read {path}" in command("fit", path, *FIT)[1]


def test_columns_aligned_by_spaces(command):
    flags = [FILES / "aligned.txt", "--model", "normal", "--column", "estimate=BETA", "--method", "reml"]
    assert "--separator whitespace" in command("fit", *flags)[1]
    assert "a point mass at 0.0030316" in command("fit", *flags, "--separator", "whitespace")[1]


def test_what_write_table_saves(command, tmp_path):
    rows = "".join(f'"{n}" "{g} x"  {s}\t{t}\r\n' for n, (g, s, t) in enumerate(TABLE.iter_rows()))
    (path := tmp_path / "a.txt").write_text('"group" "successes" "trials"\r\n' + rows, newline="")
    found, _ = command("fit", path, *FIT, "--separator", "whitespace", "--row-names")
    assert_frame_equal(found, EXPECTED.with_columns(pl.col("group") + " x"))


def test_words_for_missing_values(command, tmp_path):
    flags = [FILES / "withheld.csv", *FIT, "--column", "successes=returns", "--column", "trials=stays"]
    assert (
        "'Withheld' is not a number; if it means that there is none, use --missing"
        in command("fit", *flags)[1]
    )
    table, summary = command("fit", *flags, "--missing", "withheld", "--save", tmp_path / "a.json")
    assert "alpha = 16.793, beta = 87.18" in summary
    assert "withheld for being small" in summary
    assert_frame_equal(command("apply", tmp_path / "a.json", flags[0])[0], table)


def test_a_code_for_missing_values_in_a_frame():
    coded = pl.concat([TABLE, TABLE[:1].with_columns(pl.lit(-9, pl.Int64).alias("successes"))])
    assert_frame_equal(jb.shrink(coded, "binomial", method="ml", missing="-9").table, EXPECTED)


def test_a_parquet_folder_with_its_partitions(command, tmp_path):
    labelled = TABLE.with_columns(group=pl.Series(["007", "07", "7", "a b"]))
    labelled.write_parquet(folder := tmp_path / "data", partition_by="group")
    (folder / "_SUCCESS").touch()
    assert_frame_equal(command("fit", folder, *FIT)[0], EXPECTED.with_columns(labelled["group"]))
    assert "add it to the input's folder" in command("fit", folder, *FIT, "--out", folder / "b.parquet")[1]


def test_true_and_false_as_successes(command, tmp_path):
    rows = [f"{g},{'TRUE' if k < s else 'False'}" for g, s, t in TABLE.iter_rows() for k in range(t)]
    (path := tmp_path / "a.csv").write_text("\n".join(["group,successes", *rows]))
    assert "--column trials=1" in command("fit", path, *FIT)[1]
    assert_frame_equal(command("fit", path, *FIT, "--column", "trials=1")[0], EXPECTED)


def test_a_tsv_with_a_comma_in_its_header_and_inches_in_a_cell(command, tmp_path):
    TABLE.with_columns(pl.lit('32"').alias("size, in, out, all")).write_csv(
        path := tmp_path / "a.tsv", separator="\t", quote_style="never"
    )
    assert_frame_equal(command("fit", path, *FIT)[0], EXPECTED)


def test_merged_cells_as_pandas_saves_an_index(command, tmp_path):
    rows = TABLE.with_columns(region=pl.Series([2020, 2020, 2021, 2021])).to_pandas()
    rows.set_index(["region", "group"]).to_excel(path := tmp_path / "a.xlsx")
    found, _ = command("fit", path, *FIT, "--keep", "region")
    assert_frame_equal(found, EXPECTED.with_columns(region=pl.Series(rows["region"])))
    assert "column 'region' has merged cells" in command("fit", path, *FIT, "--column", "trials=region")[1]


def test_hidden_rows_are_named_and_can_be_left_out(command, tmp_path):
    book = openpyxl.Workbook()
    for row in [TABLE.columns, ["e", 1, 2], *TABLE.rows()]:
        book.active.append(row)
    book.active.row_dimensions[2].hidden = True
    book.save(path := tmp_path / "a.xlsx")
    table, summary = command("fit", path, *FIT)
    assert table.height == 5
    assert "hides 1 row, from row 2: they count too, unless you add --skip-hidden" in summary
    assert_frame_equal(command("fit", path, *FIT, "--skip-hidden")[0], EXPECTED)


def test_a_loss_without_a_premium_stops_only_its_slice(command):
    columns = ["--column", "group=firm", "--column", "total=loss", "--column", "weight=premium"]
    table, summary = command(
        "fit", FILES / "loss_without_premium.csv", "--model", "credibility", *columns, "--by", "line"
    )
    assert "variance 0.030279" in summary
    assert "line 'motor' has no fit: row 6, column 'loss'" in summary
    assert dict(table["line", "status"].unique().iter_rows()) == {"motor": "invalid", "fire": "ok"}


@pytest.mark.parametrize(
    "labels",
    [
        pd.cut([1, 2, 3, 4], 4),
        pd.period_range("2020-01", periods=4, freq="M"),
        [uuid.UUID(int=n) for n in range(4)],
    ],
    ids=["bands", "periods", "uuids"],
)
def test_pandas_labels_of_any_type_as_groups_slices_and_covariates(labels):
    frame = TABLE.to_pandas().assign(group=labels, when=np.arange(4).astype("datetime64[s]"))
    found = jb.shrink(frame, "binomial", method="ml").table
    assert found["group"].tolist() == list(labels)
    np.testing.assert_allclose(found["posterior_mean"], EXPECTED["posterior_mean"])
    frame = pd.concat([TABLE.to_pandas().assign(kind=label) for label in list(labels)[:2]]).drop(
        columns="group"
    )
    for options in ({"by": "kind"}, {"covariates": "kind"}):
        found = jb.shrink(frame, "binomial", method="ml", **options).table
        np.testing.assert_allclose(found["posterior_mean"], [*EXPECTED["posterior_mean"]] * 2, rtol=1e-6)


def test_binary_labels_and_kept_lists_become_text(command, tmp_path):
    table = TABLE.with_columns(group=pl.Series([b"a", b"\xff", b"c", b"d"]), tags=pl.concat_list("trials", 1))
    table.write_parquet(path := tmp_path / "a.parquet")
    found, _ = command("fit", path, *FIT, "--keep", "tags")
    assert found["group", "tags"].row(1) == (r"\xff", "[45, 1]")


def test_periods_from_parquet_are_not_written_as_their_codes(command, tmp_path):
    frame = TABLE.to_pandas().assign(group=pd.period_range("2020-01", periods=4, freq="M"))
    frame.to_parquet(path := tmp_path / "a.parquet")
    assert "column 'group' has a type that only Parquet can hold" in command("fit", path, *FIT)[1]


def test_a_label_that_no_workbook_can_hold(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text(CLEAN.replace("\na,", "\na\uffff,"), encoding="utf-8")
    assert cli.main(["fit", str(path), *FIT, "--out", str(tmp_path / "b.xlsx")]) == 2
    assert "a cell cannot hold" in capsys.readouterr().err


def test_the_strongest_hits_can_be_told_apart():
    table = pl.DataFrame({"estimate": [0.1, -0.5, 0.3, 60, 70], "se": 1.0})
    found = jb.shrink(table, "normal", prior="adaptive").table
    assert found["lfsr"][3:].to_list() == [0, 0]
    assert -np.inf < found["log_lfsr"][4] < found["log_lfsr"][3] < -1000


def test_shrink_lists_its_arguments_and_refuses_others():
    assert {"per_row", "covariates", "noise_df"} < inspect.signature(jb.shrink).parameters.keys()
    with pytest.raises(ValueError, match="did you mean 'covariates'"):
        jb.shrink(TABLE, "binomial", covariate="x")


def started(tmp_path, *arguments, **options):
    (tmp_path / "a.csv").write_text(CLEAN.replace("\na,", "\né,"), encoding="utf-8")
    (tmp_path / "out.csv").write_text("old")
    command = [sys.executable, "-m", "jaxbayes", *arguments, "--out", "out.csv"]
    return subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.end_to_end
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_run_that_is_stopped_leaves_nothing(tmp_path, number):
    before = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job would pass on "ignore"
    run = started(tmp_path, "fit", "-", *FIT, stdin=subprocess.PIPE)
    signal.signal(signal.SIGINT, before)
    while not list(tmp_path.glob(".*")) and run.poll() is None:
        time.sleep(0.05)
    time.sleep(0.5)
    run.send_signal(number)
    assert (run.wait(60), run.communicate()[1]) == (128 + number, "")
    assert not list(tmp_path.glob(".*"))
    assert (tmp_path / "out.csv").read_text() == "old"


@pytest.mark.end_to_end
def test_an_ascii_terminal_gets_escapes(tmp_path):
    run = started(
        tmp_path, "fit", "a.csv", *FIT, stdout=subprocess.PIPE, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert r"\xe9" in run.communicate()[0]
    assert run.returncode == 0


@pytest.mark.end_to_end
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_run_that_cannot_print_changes_no_file(tmp_path):
    with open("/dev/full", "w") as full:
        run = started(tmp_path, "fit", "a.csv", *FIT, stdout=full)
        assert "cannot print the summary" in run.communicate()[1]
    assert (run.returncode, (tmp_path / "out.csv").read_text()) == (2, "old")


def test_a_parquet_folder_says_what_it_leaves_out(command, tmp_path):
    (folder := tmp_path / "data").mkdir()
    TABLE.write_parquet(folder / "a.parquet")
    assert "file" not in command("fit", folder, *FIT)[1].split("Wrote")[0]
    TABLE.write_parquet(folder / "000001_0")
    TABLE.drop("trials").write_parquet(folder / "b.parquet")
    table, summary = command("fit", folder, *FIT)
    assert_frame_equal(table, EXPECTED)
    assert "were read, and not '000001_0'" in summary
    assert "'b.parquet' has no column 'trials'" in summary
    (folder / "_delta_log").mkdir()
    assert "is a Delta table" in command("fit", folder, *FIT)[1]


@pytest.mark.parametrize("code", [-9, [-9.0], np.int64(-9)])
def test_a_number_as_the_code_for_missing_values(code):
    coded = pl.concat([TABLE, TABLE[:1].with_columns(pl.lit(-9, pl.Int64).alias("successes"))])
    assert_frame_equal(jb.shrink(coded, "binomial", method="ml", missing=code).table, EXPECTED)


def test_a_switch_takes_0_and_1():
    assert [jb.shrink(TABLE, "binomial", method="ml", predict=x).table.height for x in (0, 1)] == [4, 5]
    with pytest.raises(ValueError, match=r"^`predict` must be of type bool"):
        jb.shrink(TABLE, "binomial", predict="no")


def test_other_roles_are_not_advised_as_keywords():
    with pytest.raises(ValueError, match=r'or else columns=\{"variance": NAME\}, or columns=\{"t": NAME\}'):
        jb.shrink(pl.DataFrame({"estimate": [1, 2]}), "normal")
