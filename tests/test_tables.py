"""`jaxbayes fit` and `shrink`, from a file to a result."""

import datetime
import io
import json
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from polars.testing import assert_frame_equal
from reference import CASES, load
from scipy import stats

import jaxbayes as jb
from jaxbayes import cli
from jaxbayes import distributions as dist
from jaxbayes.tables.estimators import posteriors
from jaxbayes.tables.output import workbooks

CONFIGS = sorted((Path(__file__).parents[1] / "configs").glob("*.toml"))
SAVED = Path(__file__).parent / "saved"
CLEAN = "group,estimate,se\na,1.5,0.5\nb,-2,1\nc,4.25,0.75\n"
NORMAL_ML = ["--model", "normal", "--method", "ml"]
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


def workbook(**sheets):
    book, content = openpyxl.Workbook(write_only=True), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


@pytest.fixture
def run(tmp_path, command):
    """Run the command line on some text."""

    def run(content, *flags, model="normal", name="data.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return command("fit", tmp_path / name, "--model", model, "--method", "ml", *flags)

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
@pytest.mark.end_to_end
def test_every_config_runs_from_any_folder(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["fit", "--config", str(config), "--out", "out.parquet"]) == 0
    assert pl.read_parquet("out.parquet")["posterior_mean"].is_finite().all()


@pytest.mark.parametrize("saved", sorted(SAVED.glob("*.json")), ids=lambda path: path.stem)
def test_a_file_of_format_1_reproduces_its_plug_in_fit(saved, command):
    """These files must never be written anew. The test is here to share the configs' compiled code."""
    config = CONFIGS[0].with_stem(saved.stem)
    method = json.loads(saved.read_text())["settings"]["method"]
    fitted, _ = command("fit", "--config", config, "--method", method)
    if "plugin_sd" in fitted.columns:
        mean, reach = pl.col("posterior_mean"), 1.959963984540054 * pl.col("plugin_sd")
        fitted = fitted.with_columns(posterior_sd="plugin_sd", lower=mean - reach, upper=mean + reach)
    applied, _ = command("apply", saved, config.parent / tomllib.loads(config.read_text())["data"])
    assert_frame_equal(applied, fitted, rel_tol=1e-6, abs_tol=1e-9)


def test_a_pipeline_from_standard_input_to_standard_output():
    flags = ["--model", "credibility", "--column", "value=estimate", "--out", "-"]
    command = [sys.executable, "-m", "jaxbayes", "fit", "-", *flags]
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
        (CLEAN.replace(",", ";").replace(".", ","), []),
        (CLEAN.replace(",", ";"), []),
        (CLEAN.replace(",", "\t"), []),
        (CLEAN.replace(",", ":").replace(".", ","), ["--separator", ":", "--decimal", ","]),
        ("\n" + CLEAN.replace("\n", "\r").replace("-", "\N{MINUS SIGN}"), []),
        (CLEAN.replace("estimate", "Log Odds"), ["--column", "estimate=log_odds"]),
        ('The "title\n\n' + CLEAN, ["--skip-rows", "2"]),
        (CLEAN.encode("utf-16"), ["--encoding", "utf-16"]),
        (CLEAN.replace("estimate", "effect"), ["--column", "estimate=effect"]),
        (CLEAN.replace("group", '""'), []),
        (CLEAN.replace("group,", ""), ["--row-names"]),
        ("group,estimate,vi\na,1.5,0.25\nb,-2,1\nc,4.25,0.5625\n", ["--column", "variance=vi"]),
        (f"group,estimate,t\na,1.5,3\nb,-2,-2\nc,4.25,{4.25 / 0.75}\n", ["--column", "t=t"]),
    ],
)
def test_files_as_people_save_them(run, content, flags):
    assert run(content, *flags)[0].equals(run(CLEAN)[0])


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (CLEAN.replace(",", ":"), [], "--separator"),
        (
            "Title\n" + CLEAN,
            [],
            "row 2 has 3 fields, but the header in row 1 has 1; if there are lines above",
        ),
        (CLEAN.replace("group,", ""), [], "use --row-names"),
        ("Title,,\n" + CLEAN, [], "--skip-rows"),
        ("\n" + CLEAN + "\nd,1,234,1\n", [], "row 7 has 4 fields"),
        ("estimate;se\n1.234;1\n987;1\n", [], "'1.234' is not a number; if '.' is the decimal mark"),
        ("estimate;se\n1.5;1\n2,5;1\n", [], "row 2, column 'estimate': '1.5' is not a number"),
        (CLEAN + "Total,3.75,2.25\n", [], "row 5 is the total"),
        (CLEAN, ["--sheet", "a"], "is for .xlsx"),
        (CLEAN, ["--plot", "a.doc"], "--plot must end in"),
        (CLEAN, ["--plot", "no/such/a.png"], "does not exist"),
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
        ("group,estimate,se\na,NA,1\n", [], "column 'estimate' holds no numbers"),
        ("group,estimate,se\na,NA,1\nb,1,NA\n", [], "no row carries any information"),
        (CLEAN, ["--model", "norml"], "did you mean 'normal'"),
        (CLEAN, ["--prior", "beta"], "not a prior for the normal model"),
        (CLEAN, ["--level", "95"], "level must lie between 0 and 1"),
        (CLEAN, ["--out", "result.doc"], "must end in"),
        (CLEAN, ["--treshold", "0"], "did you mean '--threshold'"),
        ("successes,trials\n0.25,4\n", ["--model", "binomial"], "0.25 is not a whole number"),
        ("group,successes,trials\na,5,4\na,0,9\n", ["--model", "binomial"], "row 2, column 'successes'"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_cause(run, content, flags, message):
    assert message in run(content, *flags)[1]


def test_the_input_is_never_overwritten(run, tmp_path):
    assert "would overwrite" in run(CLEAN, "--out", str(tmp_path / "data.csv"))[1]
    (tmp_path / "link.png").symlink_to("data.csv")
    assert "would overwrite" in run(CLEAN, "--plot", str(tmp_path / "link.png"))[1]
    assert (tmp_path / "data.csv").read_text() == CLEAN


def test_a_late_failure_leaves_every_output_as_it_was(run, tmp_path):
    out, plot = tmp_path / "old.xlsx", tmp_path / "new.png"
    out.write_text("earlier")
    assert "a cell cannot hold" in run(CLEAN.replace("b,", "\a,"), "--out", str(out), "--plot", str(plot))[1]
    assert (out.read_text(), plot.exists()) == ("earlier", False)


def test_a_workbook_keeps_its_labels_and_digits(run):
    rows = [["007", 1.5e-12, 1e-13], [], [7, -2.000000000000001e-12, "1e-12"], ["NA", None, 1]]
    rows += [[datetime.date(2020, 1, 2), 4e-12, 1e-12]]
    content = workbook(cover=[["Notes"]], data=[["Title"], [], ["Group", "estimate", "se"], *rows])
    assert "for 'data', --sheet" in run(content, name="a.xlsx")[1]
    assert "did you mean 'data'" in run(content, "--sheet", "dat", name="a.xlsx")[1]
    result, _ = run(content, "--sheet", "data", "--skip-rows", "1", name="a.xlsx")
    assert result["Group"].to_list() == ["007", "7", "NA", "2020-01-02"]
    assert result["raw"].to_list() == [1.5e-12, -2.000000000000001e-12, None, 4e-12]
    broken = workbook(data=[["estimate", "se"], [1, 1], [], ["#DIV/0!", 1]])
    assert "row 4, column 'estimate': '#DIV/0!'" in run(broken, name="a.xlsx")[1]
    assert "as a workbook" in run(CLEAN, name="a.xlsx")[1]


def test_labels_are_text_cells_in_a_workbook(run, tmp_path):
    expected, _ = run("group,estimate,se\n=1+1,1,1\n007,5,0\n#N/A,9,1\n")
    assert cli.main(["fit", str(tmp_path / "data.csv"), *NORMAL_ML, "--out", str(tmp_path / "a.xlsx")]) == 0
    columns = {x[0].value: x[1:] for x in openpyxl.load_workbook(tmp_path / "a.xlsx").active.columns}
    assert [(x.value, x.data_type) for x in columns["group"]] == [("=1+1", "s"), ("007", "s"), ("#N/A", "s")]
    assert [x.value for x in columns["weight"]] == [1, "inf", 1]
    np.testing.assert_allclose([x.value for x in columns["upper"]], expected["upper"], rtol=1e-15)


def test_kept_columns_follow_their_groups(run, tmp_path):
    content = "group,estimate,se,status,code,size\nb,1,1,new,007,2.5\na,5,1,=old,8,NA\nb,2,1,new,007,2.5\n"
    flags = ["--keep", "status", "--keep", "code", "--keep", "size"]
    result, summary = run(content, *flags)
    assert result["group", "status", "input_status"].rows() == [("b", "ok", "new"), ("a", "ok", "'=old")]
    assert "1 of the input's rows repeat a group" in summary
    book = tmp_path / "a.xlsx"
    assert cli.main(["fit", str(tmp_path / "data.csv"), *NORMAL_ML, *flags, "--out", str(book)]) == 0
    rows = list(openpyxl.load_workbook(book).active.values)
    assert [row[-2:] for row in rows] == [("code", "size"), ("007", 2.5), ("8", None)]
    assert run(content.replace(",", ";").replace("2.5", "-2,5"), *flags)[0]["size"][0] == "-2.5"


def test_row_names_label_the_rows_and_pool_nothing(run):
    assert run(",estimate,se\n0,1,1\n1,5,1\n0,9,1\n")[0]["group", "raw"].rows() == [
        ("0", 1),
        ("1", 5),
        ("0", 9),
    ]
    content = workbook(data=[[None, "estimate", "se"], ["x", 1, 1], ["y", 5, 1]])
    assert run(content, name="a.xlsx")[0]["group"].to_list() == ["x", "y"]
    result = jb.shrink(pd.DataFrame({"estimate": [1, 5], "se": 1}, ["x", "y"]), "normal", method="ml")
    assert result.table["group"].tolist() == ["x", "y"]
    assert repr(result).startswith("Model           normal, 2 groups")


def test_limits_are_refused_before_any_fit(tmp_path):
    many = pl.DataFrame({"group": 1, "category": range(2001), "count": 1, "estimate": 1, "se": 1})
    with pytest.raises(ValueError, match="2 to 2,000 categories"):
        jb.shrink(many, "multinomial")
    with pytest.raises(ValueError, match="up to 20 outcomes"):
        jb.shrink(many, "multivariate", columns={"outcome": "category"})
    with pytest.raises(ValueError, match="a sheet holds 1,048,575 rows"):
        workbooks.write([pl.DataFrame({"raw": np.zeros(2**20)})], tmp_path / "a.xlsx")


def test_labels_stay_as_typed_and_stay_text(run):
    result, summary = run("group,estimate,se\n007,1,1\n7,5,1\nNA,9,1\n=1+1,-4,1\n-5,NA,1\n")
    assert result["group"].to_list() == ["007", "7", "NA", "'=1+1", "-5"]
    assert result["status"].to_list() == ["ok"] * 4 + ["no_data"]
    assert "apostrophe" in summary
    assert "1 of the groups carried no information" in summary


@pytest.mark.parametrize("twin", ["a ", "A", "a\N{NO-BREAK SPACE}"])
def test_labels_that_look_alike_are_pointed_out(run, twin):
    result, summary = run(CLEAN + f"{twin},3,1\nTotal,7,1\n")
    assert result["group"].to_list() == ["a", "b", "c", twin, "Total"]
    assert f"The labels 'a' and {twin!r} look alike" in summary


def test_rows_that_share_a_group_are_pooled(run):
    result, _ = run("group,estimate,se\nz,1,1\na,9,2\nz,6,2\nz,,1\nm,3,0\nm,8,1\n")
    assert result["group"].to_list() == ["z", "a", "m"]
    np.testing.assert_allclose(result["raw", "weight"], [[2, 1.25], [9, 0.25], [3, np.inf]])
    result, _ = run("group,variance,df\nz,1,2\na,9,2\nz,6,8\n", model="variance")
    np.testing.assert_allclose(result["raw", "weight"], [[5, 10], [9, 2]])
    assert "the rows are numbered" in run(CLEAN.replace("group", "grop"))[1]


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


PUPS = pl.read_csv(CONFIGS[0].parent / "data/rat_pups.csv", new_columns=["group", "sex", "value"])


def test_the_location_model_discounts_outliers_at_the_likelihoods_maximum():
    absent = pl.DataFrame({"group": [1, 99], "sex": "Male", "value": [None, None]}, PUPS.schema)
    result, fit = jb.shrink(pl.concat([PUPS, absent]).reverse(), "location", method="ml")
    result, grid = result.sort("group"), np.linspace(2, 11, 901)
    litters = [rows["value"].to_numpy()[:, None] for rows in PUPS.sort("group").partition_by("group")]

    def joint(loc, scale, noise):
        likelihood = [stats.t.pdf(x, 4, grid, noise).prod(axis=0) for x in litters]
        return likelihood * stats.norm.pdf(grid, loc, scale) * (grid[1] - grid[0])

    best = np.array([fit.prior.loc, fit.prior.scale, fit.noise_scale])
    masses = joint(*best)
    for step in 1e-4 * np.vstack([np.eye(3), -np.eye(3)]):
        assert np.log(joint(*best + step).sum(axis=1)).sum() < np.log(masses.sum(axis=1)).sum()
    np.testing.assert_allclose(result["posterior_mean"], [*masses @ grid / masses.sum(axis=1), best[0]])
    np.testing.assert_allclose(result["raw", "weight"][:27], [[x.mean(), len(x)] for x in litters])
    assert result["posterior_mean"][5] > result["raw"][5] > best[0]  # the litter with a runt
    assert result["status"].to_list() == ["ok"] * 27 + ["no_data"]


def test_normal_noise_of_a_given_scale_is_the_mixed_model(run):
    """The values are from lme(method = "ML") in R's nlme 3.1-170, which also found the noise's scale."""
    flags = ["--noise", "normal", "--noise-scale", "0.443122298", "--method", "ml"]
    result, summary = run(PUPS.write_csv(), *flags, model="location")
    np.testing.assert_allclose(result["posterior_mean"][0, 5, 11], [6.809984628, 6.9111906, 7.026121995])
    assert "-233.0623" in summary
    assert "normal: scale = 0.44312 (given)" in summary


@pytest.mark.parametrize(
    ("model", "options", "prior", "noise"),
    [
        ("normal", {"prior": "student-t"}, dist.StudentT, None),
        ("normal", {"prior": "horseshoe"}, dist.Horseshoe, None),
        (
            "location",
            {"prior": "cauchy", "noise_df": 7, "noise_scale": 2},
            dist.Cauchy,
            dist.StudentT(7, 0, 2),
        ),
        ("location", {"prior": "laplace", "noise": "logistic"}, dist.Laplace, dist.Logistic()),
    ],
)
def test_priors_and_noise_reach_the_fit(monkeypatch, model, options, prior, noise):
    """Each of these pairs is slow to compile, and the fits have tests of their own."""
    fit = Mock(side_effect=InterruptedError)
    monkeypatch.setattr(posteriors, "fit", fit)
    with pytest.raises(InterruptedError):
        jb.shrink(PUPS.with_columns(estimate="value", se=1), model, **options)
    (data, asked), keywords = fit.call_args
    assert (asked, keywords["method"], keywords["fit_noise"]) == (prior, "bayes", "noise" in options)
    assert repr(getattr(data, "noise", None)) == repr(noise)


@pytest.mark.parametrize(
    ("group", "value", "options", "message"),
    [
        ([1, 2, 3], [1, 2, 3], {}, "no group has two values.*`noise_scale`"),
        ([1] * 7, [5] * 6 + [4], {}, "too many values within groups are equal"),
        ([1, 1], [1, np.inf], {}, "row 2, column 'value': value must be finite"),
        ([*range(2000), *[7] * 2000], range(4000), {}, "group 7 has 2,001 values.* takes 1,000 at most"),
        ([1], [1], {"noise": "cauchy", "noise_df": 3}, "`noise_df` is for student-t"),
        ([1], [1], {"noise_scale": 0}, "`noise_scale` must be positive"),
        ([1], [1], {"noise": "student"}, "did you mean 'student-t'"),
    ],
)
def test_mistakes_in_the_location_model(group, value, options, message):
    with pytest.raises(ValueError, match=message):
        jb.shrink(pl.DataFrame({"group": group, "value": np.array(value)}), "location", **options)


def lines(axes):
    return {line.get_label(): line.get_xydata().T for line in axes.lines}


def test_a_plot_shows_the_result_and_the_fit():
    names = ["$5 to $^", "b", "c"]
    table = pd.DataFrame({"group": names, "estimate": [3.0, 0.0, -3.0], "se": 1.0})
    panels = "shrinkage", "intervals", "prior", "influence"
    figure = jb.plot(*jb.shrink(table, "normal", method="ml"), panels, figure=Figure())
    shrinkage, intervals, prior, influence = figure.axes
    np.testing.assert_allclose(
        shrinkage.collections[0].get_offsets(), [[3, 2.5], [0, 0], [-3, -2.5]], atol=1e-9
    )
    assert [label.get_text() for label in intervals.get_yticklabels()] == ["c", "b", r"\$5 to \$^"]
    (x, share), half = lines(prior)["fitted prior"], np.diff(prior.patches[0].get_data().edges)[0] / 2
    np.testing.assert_allclose(share, np.diff(stats.norm.cdf([x - half, x + half], 0, 5**0.5), axis=0)[0])
    exact = np.diff(stats.norm.cdf([x - half, x + half], 0, 6**0.5), axis=0)[0]
    np.testing.assert_allclose(lines(prior)["what the fit predicts"][1], exact, atol=4 * (0.1 / 2**19) ** 0.5)
    x, mean = lines(influence)["se 1"]
    np.testing.assert_allclose(mean, 5 / 6 * x, atol=1e-9)


def test_a_plot_of_many_groups_holds_few_marks_and_shows_a_point_mass():
    table, fit = jb.shrink(pl.DataFrame({"estimate": [-0.1, 0, 0.1], "se": 1}), "normal", method="ml")
    raw = np.append(np.random.default_rng(0).normal(size=10**5), 1e12)
    table = table.sample(len(raw), with_replacement=True).with_columns(raw=raw)
    figure, picture = jb.plot(table, fit, figure=Figure()), io.BytesIO()
    figure.savefig(picture, format="svg")
    assert picture.tell() < 300_000
    assert figure.axes[0].get_xlim()[1] < 5
    assert set(lines(figure.axes[2])["fitted prior (up to 1.00)"][1]) == {0, 1}


def test_each_slice_gets_its_own_panels():
    rows = pl.DataFrame({"metric": [*"aaabbb"], "estimate": [3.0, 0, -3, 30, 0, -30], "se": 1.0})
    _, second = jb.plot(
        *jb.shrink(rows, "normal", method="ml", by="metric"), "influence", figure=Figure()
    ).axes
    x, mean = lines(second)["se 1"]
    np.testing.assert_allclose(mean, 599 / 600 * x, atol=1e-9)


def test_a_values_pull_is_linear_under_normal_noise():
    table, fit = jb.shrink(PUPS, "location", method="ml", noise="normal", noise_scale=2)
    fit = fit.replace(prior=dist.Normal(6.0, 0.5))
    distance, pull = lines(jb.plot(table, fit, "influence", figure=Figure()).axes[0])["among 13 values"]
    np.testing.assert_allclose(pull, distance / (13 + 2**2 / 0.5**2), atol=1e-12)


def test_vectors_get_a_row_of_panels_for_each_component():
    result = jb.shrink(pl.read_csv(CASES / "multivariate_berkey/data.csv"), "multivariate", method="ml")
    (axes,) = jb.plot(*result, "prior", components=[2], figure=Figure()).axes
    x, share = lines(axes)["fitted prior"]
    assert x[share.argmax()] == pytest.approx(result.fit.prior.loc[1], abs=0.01)
    with pytest.raises(ValueError, match=r"choose from shrinkage, intervals, prior, check$"):
        jb.plot(*result, "influence")
