"""`jaxbayes fit` and `shrink`, from a file to a result."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from reference import CASES, load
from scipy import stats

import jaxbayes as jb
from jaxbayes import cli

CONFIGS = sorted((Path(__file__).parents[1] / "configs").glob("*.toml"))
CLEAN = "group,estimate,se\na,1.5,0.5\nb,-2,1\nc,4.25,0.75\n"
RESULT = [
    "raw",
    "weight",
    "prior_mean",
    "credibility",
    "posterior_mean",
    "posterior_sd",
    "lower",
    "upper",
    "status",
]


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Run the command line on some text. Gives the result, or None, and what was printed."""
    monkeypatch.setattr(cli, "_keep_compiled_code", lambda: None)

    def run(content, *flags, model="normal", name="data.csv"):
        data, out = tmp_path / name, tmp_path / "out.csv"
        data.write_bytes(content if isinstance(content, bytes) else content.encode())
        out.unlink(missing_ok=True)
        status = cli.main(["fit", str(data), "--model", model, "--method", "ml", "--out", str(out), *flags])
        printed = capsys.readouterr()
        assert (status, out.exists()) in [(0, True), (2, False)]
        if status:
            assert printed.err.count("\n") == 1
            return None, printed.err
        return pl.read_csv(out, schema_overrides={"group": pl.String}), printed.out

    return run


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("beta_binomial_rats", "binomial"),
        ("gamma_poisson_pumps", "poisson"),
        ("normal_bcg", "normal"),
        ("dirichlet_multinomial_alleles", "multinomial"),
        ("variance_simulated", "variance"),
    ],
)
def test_the_cases_from_their_files(run, name, model):
    case = load(name)
    values = case.values.get("ml", case.values)
    result, summary = run((CASES / name / "data.csv").read_text(), model=model)
    assert [column for column in result.columns if column in RESULT] == RESULT
    for column in {"posterior_mean", "posterior_sd", "blup_se", "moderated_variance"} & values.keys():
        case.check(result[column], np.ravel(values[column]), "ml_rtol" if model == "variance" else "rtol")
    assert f"{values['log_marginal_likelihood']:.4f}" in summary


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_every_config_runs_from_any_folder(config, tmp_path, monkeypatch):
    monkeypatch.setattr(cli, "_keep_compiled_code", lambda: None)
    monkeypatch.chdir(tmp_path)
    assert cli.main(["fit", "--config", str(config), "--out", "out.parquet"]) == 0
    assert pl.read_parquet("out.parquet")["posterior_mean"].is_finite().all()


def test_a_pipeline_from_standard_input_to_standard_output():
    command = [sys.executable, "-m", "jaxbayes", "fit", "-", "--model", "normal", "--out", "-"]
    done = subprocess.run(command, input=CLEAN.encode(), capture_output=True, check=True)
    assert pl.read_csv(done.stdout)["group"].to_list() == ["a", "b", "c"]
    assert done.stderr.startswith(b"Model")


def test_help_loads_neither_jax_nor_polars():
    script = "import sys, jaxbayes.cli; sys.exit('jax' in sys.modules or 'polars' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), []),
        (CLEAN.replace("group,estimate,se", "group, Estimate ,SE"), []),
        (CLEAN.replace("\nb", "\n\n,,\nb") + "\n\n", []),
        (CLEAN.replace(",-2,", ', -2.0 ,"').replace('"1\n', '"1e0"\n'), []),
        (CLEAN.replace(",", ";").replace(".", ","), ["--separator", ";", "--decimal", ","]),
        ('The "title\n\n' + CLEAN, ["--skip-rows", "2"]),
        (CLEAN.encode("utf-16"), ["--encoding", "utf-16"]),
        (CLEAN.replace("estimate", "effect"), ["--column", "estimate=effect"]),
    ],
)
def test_files_as_people_save_them(run, content, flags):
    assert run(content, *flags)[0].equals(run(CLEAN)[0])


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (CLEAN.replace(",", ";"), [], "--separator"),
        ("Title\n" + CLEAN, [], "--skip-rows"),
        (
            CLEAN.replace("1.5", '"1,5"'),
            [],
            "row 2, column 'estimate': '1,5' is not a number; if ',' is the decimal",
        ),
        (CLEAN.replace("-2", "two"), [], "row 3, column 'estimate': 'two' is not a number"),
        (CLEAN.replace("0.75", "-0.75"), [], "row 4, column 'se': se must be non-negative, but is -0.75"),
        (CLEAN.replace("b,", ","), [], "row 3, column 'group': the label is empty"),
        (CLEAN.replace("estimate", "estimat"), [], "did you mean 'estimat'"),
        (CLEAN.replace("group", "se"), [], "2 columns are named 'se'"),
        (CLEAN.replace("a,", "é,").encode("cp1252"), [], "--encoding"),
        (CLEAN + "a,1,0\na,2,0\n", [], "row 6, column 'estimate': 2.0 has se 0"),
        ("", [], "no rows"),
        ("group,estimate,se\n", [], "no rows"),
        ("group,estimate,se\na,NA,1\n", [], "no row carries any information"),
        (CLEAN, ["--model", "norml"], "did you mean 'normal'"),
        (CLEAN, ["--prior", "beta"], "not a prior for the normal model"),
        (CLEAN, ["--level", "95"], "level must lie between 0 and 1"),
        (CLEAN, ["--out", "result.doc"], "must end in"),
        (CLEAN, ["--frobnicate"], "unrecognized arguments"),
        ("successes,trials\n0.25,4\n", ["--model", "binomial"], "0.25 is not a whole number"),
        ("group,successes,trials\na,5,4\na,0,9\n", ["--model", "binomial"], "row 2, column 'successes'"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_cause(run, content, flags, message):
    assert message in run(content, *flags)[1]


def test_the_input_is_never_overwritten(run, tmp_path):
    assert "would overwrite" in run(CLEAN, "--out", str(tmp_path / "data.csv"))[1]
    assert (tmp_path / "data.csv").read_text() == CLEAN


def test_labels_stay_as_typed_and_stay_text(run):
    result, summary = run("group,estimate,se\n007,1,1\n7,5,1\nNA,9,1\n=1+1,-4,1\n-5,NA,1\n")
    assert result["group"].to_list() == ["007", "7", "NA", "'=1+1", "-5"]
    assert result["status"].to_list() == ["ok"] * 4 + ["no_data"]
    assert "apostrophe" in summary
    assert "1 of the groups carried no information" in summary


def test_rows_that_share_a_group_are_pooled(run):
    result, _ = run("group,estimate,se\nz,1,1\na,9,2\nz,6,2\nz,,1\nm,3,0\nm,8,1\n")
    assert result["group"].to_list() == ["z", "a", "m"]
    np.testing.assert_allclose(result["raw", "weight"], [[2, 1.25], [9, 0.25], [3, np.inf]])
    result, _ = run("group,variance,df\nz,1,2\na,9,2\nz,6,8\n", model="variance")
    np.testing.assert_allclose(result["raw", "weight"], [[5, 10], [9, 2]])


def test_intervals_are_the_posteriors_quantiles():
    case = load("beta_binomial_rats")
    result, fit = jb.shrink(pl.DataFrame(case.columns), model="binomial", method="ml", level=0.8)
    successes, failures = case.columns["successes"], case.columns["trials"] - case.columns["successes"]
    expected = stats.beta(case.values["alpha"] + successes, case.values["beta"] + failures).interval(0.8)
    case.check(result["lower", "upper"].to_numpy().T, expected)
    case.check(fit.posterior().mean, case.values["posterior_mean"])


@pytest.mark.parametrize("kind", [pl.DataFrame, pd.DataFrame, pa.table])
def test_shrink_returns_the_kind_of_table_it_was_given(kind):
    table = kind({"school": ["x", "y", "z", "w"], "effect": [-3.0, 0.0, 3.0, None]})
    result, fit = jb.shrink(
        table, "normal", method="ml", columns={"group": "school", "estimate": "effect", "se": 1}
    )
    assert type(result) is type(table)
    assert np.asarray(result["school"]).tolist() == ["x", "y", "z", "w"]
    np.testing.assert_allclose(result["posterior_mean"], [-2.5, 0, 2.5, 0], atol=1e-12)
    assert fit.prior.variance == pytest.approx(5)
