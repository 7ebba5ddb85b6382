"""No row of a file vanishes, shifts or counts twice."""

import csv
import io
import re
import shlex
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxbayes as jb
from jaxbayes import cli
from jaxbayes.tables.input import files
from jaxbayes.tables.models.catalogue import checked_settings
from jaxbayes.tables.options.job import Job
from jaxbayes.tables.roles.assign import assign_roles

POISSON = Path(__file__).parent / "saved/poisson.json"
HEADER = "pump,failures,thousand_hours"
CLEAN = [("a", 4, 180.5), ("b", 11, 182), ("c", 7, 97), ("d", 0, 55)]
LINES = [",".join(map(str, row)) for row in CLEAN]
TEXT = "\n".join([HEADER, *LINES, ""])


@pytest.fixture(params=["whole", "in batches"])
def apply(request, command, tmp_path, monkeypatch):
    """Each group's label, count and exposure as `apply` read them, or else the message."""
    if request.param == "in batches":
        monkeypatch.setattr(files, "BATCH_ROWS", 3)
        monkeypatch.setattr(files, "BLOCK_CHARACTERS", 40)

    def run(content, *flags, name="data.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        result, printed = command("apply", POISSON, tmp_path / name, *flags)
        if result is None:
            return printed
        return result.select("pump", (pl.col("raw") * pl.col("weight")).round(), "weight").rows()

    return run


def with_notes(notes, place=3):
    rows = [line.split(",") for line in [HEADER, *LINES]]
    return "".join(
        ",".join([*row[:place], note, *row[place:]]) + "\n"
        for row, note in zip(rows, ["note", *notes], strict=True)
    )


def advice(message):
    """The first option that a message names, with its value."""
    return shlex.split(re.search(r"use (--[\w-]+( \d+| '.*'| \S+=\S*)?)", message)[1])


@pytest.mark.parametrize("place", [0, 1, 3])
@pytest.mark.parametrize(
    "notes",
    [
        [r'"12\" pipe"', "x", r'"14\" pipe"', "y"],
        [r'"12\""', r'"a\", b"', r'"14\""', '"two\nlines of 3\\" pipe"'],
        ['12" pipe', "x", '14"', "y"],
        ["steel", '"', "iron", '"'],
        ["steel", '"', '"', '"'],
        ['"open', "x", '"Big" Joe', '"closed" '],
        ['"one\ntwo, three, four, five"', '"say ""hi"",\n\n""bye"""', '"\n"', '"C:\\"'],
    ],
)
def test_quotes_lose_no_row(apply, notes, place):
    assert apply(with_notes(notes, place)) == CLEAN


def test_two_ditto_marks_in_a_row_enclose_nothing(apply):
    assert apply(f'p,q,{HEADER}\nx,y,{LINES[0]}\n",",{LINES[1]}\n') == CLEAN[:2]


def test_quotes_around_what_looks_like_rows_are_asked_about(apply):
    text = with_notes(['"big', "x", '12"', "y"])
    assert "row 2 opens a quote that closes only in row 4" in apply(text)
    assert apply(text, "--no-multiline") == CLEAN
    assert apply(text, "--multiline") == [CLEAN[0], CLEAN[3]]


@pytest.mark.parametrize("mark", ['"', '""""', "〃"])
def test_a_ditto_mark_is_no_label(apply, mark):
    text = f"{HEADER}\na,1,2\n{mark},3,4\nb,5,6\n{mark},7,8\n"
    assert re.search("row 3, column 'pump': .* is a ditto mark", apply(text))


@given(
    st.lists(st.lists(st.text('a ,;"\\\n', max_size=6), min_size=2, max_size=2), min_size=1, max_size=6),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_standard_csv_is_read_as_it_was_written(tmp_path_factory, notes, quoting):
    rows = [[str(number), *pair] for number, pair in enumerate(notes)]
    path = tmp_path_factory.getbasetemp() / "standard.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, quoting=quoting).writerows([["x", "y", "z"], *rows])
    assert files.read(Job({}, str(path))).cells.fill_null("").rows() == list(map(tuple, rows))


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_short_row_is_refused_unless_it_may_be_padded(apply, separator):
    text = with_notes("1234").replace("97,3", "97").replace(",", separator)
    message = apply(text)
    assert "row 4 has 3 fields, but the header in row 1 has 4" in message
    assert apply(text, *advice(message)) == CLEAN


def test_a_short_row_is_found_in_standard_input_and_in_a_history(command, apply, tmp_path, monkeypatch):
    text = TEXT.replace("b,11,", '"b,x",')
    (tmp_path / "past.csv").write_text(text)
    assert "in the history, row 3 has 2 fields" in apply(TEXT, "--history", tmp_path / "past.csv")
    with (tmp_path / "past.csv").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert "row 3 has 2 fields" in command("fit", "-", "--model", "poisson")[1]


def test_rows_need_no_field_for_a_separator_that_ends_only_the_header(apply):
    assert apply(TEXT.replace("hours", "hours,") + " \n,\n,,,,,\n") == CLEAN
    assert "row 3 has 3 fields" in apply(TEXT.replace("\n", ",\n").replace("b,11,", "b,"))


def workbook(rows, results=(), stale=True):
    """`results` are saved with the formulas, in order."""
    book, plain, content, values = openpyxl.Workbook(), io.BytesIO(), io.BytesIO(), iter(results)
    for row in rows:
        book.active.append(row)
    book.save(plain)

    def with_result(found):
        value = next(values, None)
        kind = ' t="str"' if isinstance(value, str) else ""
        return found[0] if value is None else f"{kind}>{found[1]}<v>{value}</v>"

    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(content, "w") as target:
        for name in source.namelist():
            xml = re.sub(r">(<f>[^<]*</f>)<v ?(/>|></v>)", with_result, source.read(name).decode())
            target.writestr(name, xml if stale else xml.replace('fullCalcOnLoad="1"', ""))
    return content.getvalue()


FORMULAS = [HEADER.split(","), *((pump, f"={count}", hours) for pump, count, hours in CLEAN)]


@pytest.mark.parametrize(("results", "row"), [([], 2), ([0, 0, 0, 0], 2), ([4, 11], 4)])
def test_formulas_that_were_never_calculated_are_refused(apply, results, row):
    message = apply(workbook(FORMULAS, results), name="a.xlsx")
    assert f"row {row}, column 'failures': its formula was never calculated" in message


def test_calculated_and_unused_formulas_are_no_obstacle(apply):
    assert apply(workbook(FORMULAS, [4, 11, 7, 0]), name="a.xlsx") == CLEAN
    assert apply(workbook(FORMULAS, [0] * 4, stale=False), name="a.xlsx") == [(x, 0, y) for x, _, y in CLEAN]
    assert apply(workbook(FORMULAS, [4, "", 7, 0]), name="a.xlsx")[1][:2] == ("b", None)
    unused = [[*HEADER.split(","), "rate"], *((*row, "=1/2") for row in CLEAN)]
    assert apply(workbook(unused), name="a.xlsx") == CLEAN


YEARS = [("a", 2019, 4, 1809), ("a", 2020, 1, 1824), ("b", 2019, 19, 4479), ("b", 2020, 27, 4494)]
POOLED = [("a", 5, 3633), ("b", 46, 8973)]


def by_year(*extra):
    """Each extra row is given with its place."""
    lines = [",".join(map(str, ("", *row))) for row in YEARS]
    for place, line in reversed(extra):
        lines.insert(place, line)
    return "\n".join(["notes,pump,year,failures,thousand_hours", *lines, ""])


@pytest.mark.parametrize(
    ("extra", "row"),
    [
        ([(2, "Total,a,,5,3633"), (4, "Total,b,,46,8973")], 4),
        ([(2, "Total,a,,5,3633"), (4, "Total,b,,46,8973"), (4, "Total,,,51,12606")], 4),
        ([(0, ",a,All years,5,3633"), (2, ",b,All years,46,8973")], 2),
        ([(4, ",a,total,5,3633"), (4, ",b,total,46,8973")], 6),
        ([(2, ",a Total,,5,3633"), (4, ",b Total,,46,8973"), (4, ",Grand Total,,51,12606")], 4),
        ([(2, ",Subtotal,,5,3633"), (4, ",Subtotal,,46,8973")], 4),
        ([(4, ",All,2019,23,6288"), (4, ",All,2020,28,6318")], 6),
        ([(0, ",TOTAL:,,51,12606")], 2),
        ([(1, ",Overall,,51,12610")], 3),
        ([(4, ",Total,,,12606")], 6),
        ([(2, ",a,,5,3633"), (4, ",b,,46,8973")], 4),
        ([(2, ",North,,5,3633"), (4, ",South,,46,8973")], 4),
    ],
)
def test_totals_are_refused_with_the_option_that_drops_them(apply, extra, row):
    message = apply(by_year(*extra))
    assert f"row {row} is the total" in message
    assert apply(by_year(*extra), *advice(message)) == POOLED


def test_a_total_under_any_name_is_known_by_its_digits(apply):
    assert "row 3 is the total of the other rows," in apply(by_year((1, ",England,2019-20,51,12606")))
    assert "row 4 is the total of the other rows of its" in apply(
        by_year((2, ",a,2019-20,5,3633"), (4, ",b,2019-20,46,8973"))
    )


def test_rows_in_doubt_can_be_declared_data(apply):
    assert "unless it is data (--all-rows)" in apply(TEXT + "Total,22,514.5\n")
    assert apply(TEXT + "Total,22,514.5\n", "--all-rows") == [*CLEAN, ("Total", 22, 514.5)]
    assert apply(TEXT + "Lot: 2,,\n", "--all-rows")[-1][:2] == ("Lot: 2", None)


def test_rows_of_a_frame_can_be_declared_data():
    arms = pl.DataFrame(
        {"group": ["drug", "talk", "combined"], "count": [10, 12, 22], "exposure": [5, 5, 10]}
    )
    with pytest.raises(ValueError, match=r"row 3 .*; unless it is data \(all_rows=True\), remove such rows"):
        jb.shrink(arms, "poisson", method="ml")
    result = jb.shrink(arms, "poisson", method="ml", all_rows=True)
    assert result.table["weight"].to_list() == [5, 5, 10]
    assert result.apply(arms, all_rows=True).height == 3
    assert result.apply(arms[2], history=arms, all_rows=True)["weight"].item() == 20


def roles(text, model, **options):
    table = pl.read_csv(text.encode())
    return assign_roles(
        files.Table(table.columns, table), checked_settings({"model": model, **options})
    ).frame


@pytest.mark.parametrize(
    ("model", "text"),
    [
        ("binomial", "group,successes,trials\nTotal,6,30\na,1,10\nb,5,20\n"),
        ("binomial", "group,successes,trials\nAll Saints,1,10\nAll Souls,2,10\nb,3,10\nTotal,6,30\n"),
        ("binomial", "group,year,successes,trials\na,1,3,14\na,Total,3,14\nb,1,5,21\nb,Total,5,21\n"),
        ("multinomial", "group,category,count\na,x,1\na,y,2\na,All,3\nb,x,4\nb,y,1\nb,All,5\n"),
        ("credibility", "group,year,value,weight\na,1,10,100\na,2,20,300\na,Total,17.5,400\n"),
        ("credibility", "group,year,value,weight\na,1,10,100\na,2,20,300\na,,17.5,400\n"),
        ("binomial", "name,successes,trials\na,1,10\nb,5,20\n,6,30\n"),
        ("normal", "group,estimate,se\na,1,0.3\nb,2,0.4\nOverall,1.36,0.24\n"),
    ],
)
def test_totals_in_each_kind_of_table(model, text):
    with pytest.raises(ValueError, match=r"row \d is the total"):
        roles(text, model)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("group,successes,trials\na,1,10\nb,2,10\nTotal,3,10\nc,4,10\n", {}),
        ("group,successes,trials\na,1,10\nb,2,20\nc,3,30\nd,6,60\n", {}),
        ("group,successes,trials\na,1,10\nb,2,10\nAll Saints,4,20\nTotal Wine,3,25\n", {}),
        ("group,successes,trials\na,1,10\na,2,10\na,3,20\nb,4,10\nb,4,10\nb,8,20\n", {}),
        ("test,arm,successes,trials\n1,all on,7,95\n1,off,7,95\n2,all on,4,80\n2,off,9,80\n", {}),
        ("age,successes,trials\nall ages,1,10\nall ages,2,20\nall ages,3,30\n", {}),
        (
            "sex,group,successes,trials\nf,a,1,9\nm,a,2,8\nall,a,3,17\nf,b,4,7\nm,b,2,6\nall,b,6,13\n",
            {"by": "sex"},
        ),
        ("sex,successes,trials\nf,117,913\nm,212,818\nall,329,1731\nall,5,6\n", {"by": "sex"}),
        ("group,successes,trials\nChad,1,10\nMali,2,10\nBosnia and Herzegovina,,\nSt. Lucia,,\n", {}),
        ("group,successes,trials\nBus,1,10\nLight goods vehicle,,\n(new),,\n#12,,\nEnd of Terrace,,\n", {}),
        ("group,age,successes,trials\na,1,2,13\na,,2,13\nb,1,5,21\nb,,5,21\n", {}),
        ("group,successes,trials\nArm: a,1,10\nArm: b,2,10\nArm: c,,\n", {}),
        ("group,successes,trials,remark\na,1,10,\nb,2,10,\nc,,,Note: closed this year\n", {}),
    ],
)
def test_ordinary_rows_pass_for_neither_totals_nor_notes(text, options):
    assert roles(text, "binomial", **options).height == text.count("\n") - 1


def test_small_counts_that_add_up_by_chance_are_no_totals():
    rng = np.random.default_rng(0)
    for _ in range(50):
        size = rng.integers(1, 30)
        exposure = np.outer(rng.integers(100, 9999, size), [1, 1, 2]).ravel()
        rows = {
            "group": np.repeat(np.arange(size), 3),
            "count": rng.poisson(exposure / 3000),
            "exposure": exposure,
        }
        assert roles(pl.DataFrame(rows).write_csv(), "poisson").height == 3 * size


@pytest.mark.parametrize(
    ("footer", "row", "count"),
    [
        ('"---"\n"Source: a register"\n\nYears: 2019, "2020\n\n', 6, 4),
        ("Source: a register,,\n* provisional,,\n,,\n", 6, 2),
        ("Figures are provisional,,\n", 6, 1),
        ("Data from the national register,NA,NA\n", 6, 1),
        (",,\nEurostat,,\n", 7, 1),
        ("Source:,a register,\n", 6, 1),
    ],
)
def test_notes_under_a_table_are_refused_with_their_count(apply, footer, row, count):
    message = apply(TEXT + footer)
    assert message.startswith(f"jaxbayes: row {row} has ")
    assert advice(message) == ["--skip-footer", str(count)]
    assert apply(TEXT + footer, *advice(message)) == CLEAN


def test_a_table_under_two_title_lines_is_no_footer(apply):
    assert advice(apply(f"Pumps\nby month\n{TEXT}")) == ["--skip-rows"]


def test_a_count_that_is_too_low_is_corrected(apply):
    for footer in ("Source: x\n\nNote: z\n", "Source: x,,\n,,\nNote: z,,\n"):
        assert "use --skip-footer 3" in apply(TEXT + footer, "--skip-footer", "1")
    assert "no rows" in apply(TEXT, "--skip-footer", "9")


def test_a_footer_in_a_workbook_a_config_and_a_frame(apply, tmp_path):
    content = workbook([HEADER.split(","), *CLEAN, [], ["Source: a register"], ["Page 1"], *[[" "]] * 1000])
    assert "row 7 has no numbers" in apply(content, name="a.xlsx")
    assert apply(content, *advice(apply(content, name="a.xlsx")), name="a.xlsx") == CLEAN
    (tmp_path / "a.toml").write_text('data = "a.xlsx"\nskip-footer = 2\nskip_where = ["pump=b*"]')
    table = files.read(cli._job({"config": str(tmp_path / "a.toml")}))
    assert table.cells[:, 0].drop_nulls().to_list() == ["a", "c", "d"]
    assert "from 'Source: a register' on" in table.notes[0]
    with pytest.raises(ValueError, match=r"row 5 has no numbers.*remove such rows"):
        jb.load(POISSON).apply(pl.read_csv(f"{TEXT}Source: a register,,\n".encode()))


def test_a_footer_is_not_cut_from_a_history_that_has_none(apply, tmp_path):
    flags = [TEXT + "Source: x\n", "--skip-footer", "1", "--history", tmp_path / "past.csv"]
    (tmp_path / "past.csv").write_text(TEXT)
    assert "past.csv holds data" in apply(*flags)
    (tmp_path / "past.csv").write_text(TEXT + "Total,22,514.5\n")
    assert apply(*flags) == [(pump, 2 * count, 2 * hours) for pump, count, hours in CLEAN]
