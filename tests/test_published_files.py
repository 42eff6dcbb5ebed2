"""Made-up tables in the layouts that agencies and laboratories publish."""

import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from bqr import read_table
from bqr._data.expressions import Expression, Factor
from bqr._data.files import compression
from bqr._data.variables import Variable
from bqr._errors import BqrWarning
from bqr._terms.parser import parse

pytestmark = pytest.mark.filterwarnings("error")

DAYS = pd.date_range("2019-06-10", periods=8).as_unit("us")
TABLE = pd.DataFrame({"day": DAYS, "level": [4.5, 3.25, 7.0, 1.5, 2.75, 9.5, 6.25, 8.0]})
ROWS = TABLE.to_csv(index=False, header=False)
CLEAN = "day,level\n" + ROWS
SPACED = ROWS.replace(",", "   ")
PROSE = "Readings since 1950, checked by the river office in June 2020\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("published") / "table.txt"

    def read(content, **options):
        path.write_text(content, encoding="utf-8")
        return read_table(path, **options)

    return read


SAME = {
    "many comments": "# station, 12\n" * 3000 + CLEAN,
    "comments with no space": "#station,12\n" * 3000 + CLEAN,
    "comments with quotes": '# a 5" gauge\n#\n' + CLEAN,
    "comments among rows": CLEAN.replace("7.0\n", "7.0\n# moved, by 2 m\n#\n") + "# end\n",
    "comments among spaced rows": "day level\n" + SPACED.replace("7.0\n", "7.0\n# moved 2 m\n"),
    "comment under the names": "day,level\n# all, checked\n" + ROWS,
    "long prose": PROSE * 400 + "\n" + CLEAN,
    "prose above spaces": PROSE * 30 + "day level\n" + SPACED,
    "units": "day,level\nUTC,m\n" + ROWS,
    "units in brackets": "day,level\n(local),[rods]\n" + ROWS,
    "units with a gap": "day,level\n,rods\n" + ROWS,
    "units with a dash": "day,level\n-,m3 s-1\n" + ROWS,
    "dashes for units": "day,level\n,-\n" + ROWS,
    "a title as wide as the table": "Central England\n" + CLEAN.replace(",", " "),
    "headings above the names": "Details,Values\n" + CLEAN,
    "names and units behind a bare #": "#day level\n#UTC m\n" + SPACED,
    "short row of units": PROSE + "day level\n   rods\n" + SPACED,
    "units with spaces": PROSE + "day level\nyyyy-mm-dd deg C\n" + SPACED,
    "two rows of units": '"logger","7","v2"\n"day","level"\n"TS","mm"\n"","Avg"\n' + ROWS,
    "formats": ("# gauge\n#\nday,level\n20d,14n\n" + ROWS).replace(",", "\t"),
    "a rule": "day level\n---------- -----\n" + SPACED,
    "rules round the names": "==== ====\nday level\n==== ====\n" + SPACED,
    "names in a comment": "# one gauge\n" * 500 + "# day,level\n" + ROWS,
    "names in a comment below prose": PROSE * 3 + "# day,   level\n#\n\n" + ROWS,
    "names and units in comments": "# day level\n# UTC m\n" + SPACED,
}


@pytest.mark.parametrize("name", SAME)
def test_layouts_that_need_no_option(read, name):
    assert_frame_equal(read(SAME[name]), TABLE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "\nSource: the river office, 2020\nFree to use\n", "notes below.*Free to use"),
        ("day level\n" + SPACED + "Site closed\n", "notes below.*Site closed"),
        ("day level\n" + SPACED + "Closed in 2020\n", "notes below"),
        ("day level\n" + SPACED.replace("8.0", "8.0  Not yet checked"), "Remarks.*'Not'"),
    ],
)
def test_notes_are_left_out_with_a_warning(read, content, message):
    with pytest.warns(BqrWarning, match=message):
        assert_frame_equal(read(content), TABLE)


def test_a_long_station_record(read):
    months = [f"  {1900 + i // 12} {i % 12 + 1:3} {i / 10:6} " for i in range(1500)]
    sun = ["---"] * 1200 + ["50.5*"] * 100 + ["60.5#"] * 198 + ["70.5# Provisional, new site"] * 2
    content = "Hilltop\nEstimates are marked *\n yyyy mm tmax sun\n degC hours\n" + "\n".join(
        map(str.__add__, months, sun)
    )
    with pytest.warns(BqrWarning, match="Provisional"):
        with pytest.raises(ValueError, match=r"flags=\['#', '\*'\]"):
            read(content)
        table = read(content, flags=["#", "*"])
    assert list(table) == ["yyyy", "mm", "tmax", "sun"]
    np.testing.assert_array_equal(table["tmax"], np.arange(1500) / 10)
    assert table["sun"].value_counts().to_dict() == {50.5: 100, 60.5: 198, 70.5: 2}


def test_an_unfamiliar_row_of_units_is_named(read):
    with pytest.warns(BqrWarning, match="Line 2 is left out.*skip_rows=1"):
        assert read("a,b,c\nrods,stone,pecks\n1,2,3\n4,5,6\n")["c"].tolist() == [3, 6]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("g,y\n#a7,1\n# b,2\n#3,3\n", {"g": ["#a7", "# b", "#3"], "y": [1, 2, 3]}),
        ("g\nm\nNA\nNA\nb\nNA\nNA\nc\n", {"g": ["m", np.nan, np.nan, "b", np.nan, np.nan, "c"]}),
        ("#,y\n1,2\n3,4\n", {"#": [1, 3], "y": [2, 4]}),
        ("#id,g\n1,a\n3,b\n", {"#id": [1, 3], "g": ["a", "b"]}),
        ("x,y\n#N/A,1\n3,4\n", {"x": [np.nan, 3], "y": [1, 4]}),
        ('x,g\n1,"a\n# b\nc"\n2,"d\ne"\n', {"x": [1, 2], "g": ["a\n# b\nc", "d\ne"]}),
        ("g,y\nm,\nkg,1\ns,2\nh,\n", {"g": ["m", "kg", "s", "h"], "y": [np.nan, 1, 2, np.nan]}),
        ("x y\n--- 1\n2 ---\n3 4\n", {"x": [np.nan, 2, 3], "y": [1, np.nan, 4]}),
    ],
)
def test_data_is_not_taken_for_comments_or_units(read, content, expected):
    assert_frame_equal(read(content), pd.DataFrame(expected))


@pytest.mark.parametrize(
    "content",
    [
        ROWS,
        SPACED,
        "# one gauge on the river\n" + ROWS,
        "# one gauge on the river\n" * 300 + SPACED,
        "Gauge 12\n" + ROWS,
        "# River record.\n" + SPACED,
    ],
    ids=range(6),
)
def test_a_file_with_no_names_asks_for_them(read, content):
    with pytest.raises(ValueError, match="names="):
        read(content)
    assert_frame_equal(read(content, names=["day", "level"]), TABLE)


@pytest.mark.parametrize("top", ["# a,b\n", "a,b\n", "a,a\nrods,stone\n", PROSE * 20, "at,7 m,x\n"])
def test_names_replace_those_of_the_file(read, top):
    assert_frame_equal(read(top + ROWS, names=["day", "level"]), TABLE)


def test_names_keep_a_first_row_with_labels_or_gaps(read):
    content = "north,Ice\nnorth,1.5\nsouth,2.5\nnorth,3.5\n"
    for options in ({}, {"skip_rows": 0}):
        table = read(content, names=["g", "y"], missing="Ice", **options)
        assert table["y"].fillna(0).tolist() == [0, 1.5, 2.5, 3.5]
    assert len(read("a,b\nc,d\n", names=["g", "h"])) == 2
    with pytest.raises(ValueError, match="names="):
        read("north,1.5\nsouth,2.5\n")


@pytest.mark.parametrize("names", [["day"], ["day", "level", "site"], []])
def test_names_must_be_as_many_as_the_columns(read, names):
    with pytest.raises(ValueError, match=f"{len(names)} names, and the rows have 2"):
        read(ROWS, names=names)


def test_columns_that_are_not_asked_for_may_hold_anything(read):
    content = "flag,day,staff,,flag,level\n" + ROWS.replace(",", ",5,x,A,").replace("20", "A,20")
    content = content.replace(",5,", ",pending,", 2)
    assert_frame_equal(read(content, columns=["level", "day"]), TABLE[["level", "day"]])
    with pytest.raises(ValueError, match=r"'pending'.*columns="):
        read(content, columns="staff")
    with pytest.raises(ValueError, match="Several columns are named 'flag'"):
        read(content, columns="flag")


def test_a_total_is_found_by_a_column_that_is_not_asked_for(read):
    with pytest.warns(BqrWarning, match="summary"):
        assert read("g,y\na,1\nb,2\nTotal,3\n", columns="y")["y"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("ending", "write"),
    [("csv", "to_csv"), ("xlsx", "to_excel"), ("parquet", "to_parquet"), ("feather", "to_feather")],
)
def test_columns_in_every_format(tmp_path, ending, write):
    path = tmp_path / f"table.{ending}"
    getattr(TABLE.assign(staff=["1"] * 7 + ["pending"]), write)(path)
    assert_frame_equal(read_table(path, columns=["day", "level"]), TABLE)
    with pytest.raises(ValueError, match="Did you mean 'level'"):
        read_table(path, columns=["day", "levels"])


def test_a_workbook_with_units_and_notes(tmp_path):
    rows = [
        ["Levels", None],
        ["day", "level"],
        [None, "m"],
        *TABLE.to_numpy().tolist(),
        ["Unchecked", None],
    ]
    pd.DataFrame(rows).to_excel(tmp_path / "t.xlsx", header=False, index=False)
    with pytest.warns(BqrWarning, match="Unchecked"):
        assert_frame_equal(read_table(tmp_path / "t.xlsx"), TABLE)
        renamed = read_table(tmp_path / "t.xlsx", names=["a", "b"])
    assert_frame_equal(renamed, TABLE.set_axis(["a", "b"], axis="columns"))


@pytest.mark.parametrize(
    ("ending", "pack"),
    [
        ("gz", gzip.compress),
        ("BZ2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
    ],
)
def test_compressed_files(tmp_path, monkeypatch, ending, pack):
    path, packed = tmp_path / f"t.csv.{ending}", pack(CLEAN.encode())
    with pytest.raises(FileNotFoundError):
        read_table(path)
    for damaged in (packed[:-12], CLEAN.encode()):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="not a readable"):
            read_table(path)
    path.write_bytes(packed)
    assert_frame_equal(read_table(path), TABLE)
    monkeypatch.setattr(compression, "MOST_UNPACKED_BYTES", 50)
    with pytest.raises(ValueError, match="over 50 bytes"):
        read_table(path)


def test_a_zip_archive_holds_one_table_of_any_format(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("data/t.parquet", TABLE.to_parquet())
        archive.writestr("__MACOSX/data/._t.parquet", "")
    assert_frame_equal(read_table(tmp_path / "t.zip"), TABLE)
    with zipfile.ZipFile(tmp_path / "t.zip", "a") as archive:
        archive.writestr("other.csv", CLEAN)
    with pytest.raises(ValueError, match=r"'other\.csv'.*Unpack"):
        read_table(tmp_path / "t.zip")


@pytest.mark.parametrize("style", ["{}*", "{} E", "e{}", "{} (p)", "{}†"])
def test_marked_estimates_name_their_flag(read, style):
    content, flag = CLEAN.replace("4.5", style.format(4.5)), style.format("").strip()
    with pytest.raises(ValueError) as error:
        read(content)
    assert f"flags={[flag]}" in str(error.value)
    assert_frame_equal(read(content, flags=flag), TABLE)


def test_flags_leave_labels_and_exponents_alone(read):
    table = read("g,y\nE,1e3\nEve,2E\n", flags="E")
    assert table.to_dict("list") == {"g": ["E", "Eve"], "y": [1000, 2]}


LABORATORY = "site;lead\na;<0,5\nb;1,25\nc;> 2400\nd;\ne;≤1\nf;<=2*\ng;3\n"


def test_limits_become_the_intervals_of_a_censored_response(read):
    table = read(LABORATORY, censored="lead", flags="*", columns=["lead", "lead_status"])
    assert list(table) == ["lead", "lead_status"]
    value = Variable(Factor(Expression("lead")), "number")
    low, high = parse("censored(lead, lead_status) ~ 1").censoring.read(value, table)
    np.testing.assert_array_equal(low, [-np.inf, 1.25, 2400, np.nan, -np.inf, -np.inf, 3])
    np.testing.assert_array_equal(high, [0.5, 1.25, np.inf, np.nan, 1, 2, 3])


@pytest.mark.parametrize(
    "cells", ["<0.5 1 2 3", "<0.5 <0.5 <0.5 3", "1 2 3 >2400", "ND 1 2", "1 <LOD <LOD", "1 2* <3"]
)
def test_limits_are_never_called_missing(read, cells):
    with pytest.raises(ValueError, match=r"censored=\['y'\].*censored\(y, y_status\)") as error:
        read("g,y\n" + "".join(f"a,{cell}\n" for cell in cells.split()))
    assert "missing=" not in str(error.value)


@pytest.mark.parametrize("cell", ["ND", "<LOD", "12.5 E", "Ice"])
@pytest.mark.parametrize("at", [0, 3])
def test_a_first_or_last_row_of_data_is_not_taken_for_a_note(read, cell, at):
    rows = ["1.5,a", "2.5,a", "3.5,a"]
    rows.insert(at, f"{cell},a")
    for top, options in [("y,g\n", {}), ("", {"names": ["y", "g"]})]:
        with pytest.raises(ValueError, match=f"'{cell}' in data row {at + 1}"):
            read(top + "\n".join(rows), **options)


def test_years_as_names_below_titles(read):
    table = read(
        '"Source","Bank",\n\n"Land","1960","1961",\n"A","1.5","2",\n"B","3","4",\n"C","5","6",\n'
    )
    assert table.to_dict("list") == {
        "Land": ["A", "B", "C"],
        "1960": [1.5, 3, 5],
        "1961": [2, 4, 6],
    }


def test_ranges_stay_labels(read):
    with pytest.warns(BqrWarning, match="read as labels.*censored="):
        assert read("age,y\n<50,1\n>=50,2\n")["age"].tolist() == ["<50", ">=50"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("y,x\nND,1\n<1,2\n2,3\n", {"censored": "y"}, "'ND'.*write the limit"),
        ("y,y_status\n<1,a\n2,b\n", {"censored": "y"}, "the file has one"),
        (CLEAN, {"censored": "day"}, "does not hold numbers"),
        (CLEAN, {"censored": "levl"}, "Did you mean 'level'"),
        (CLEAN, {"censored": "level", "text": "level"}, "both"),
        (CLEAN, {"flags": "<"}, "censored="),
        (CLEAN, {"flags": "-"}, "flags="),
        (CLEAN, {"columns": []}, "empty"),
    ],
    ids=range(8),
)
def test_options_that_cannot_be_met(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    rows=st.lists(
        st.tuples(st.sampled_from(["<", "", ">"]), st.integers(0, 9999)), min_size=1, max_size=9
    ),
    sep=st.sampled_from(",;\t "),
    top=st.sampled_from(["", "# a note\n" * 150, "Results of the spring survey\n"]),
    units=st.booleans(),
)
def test_no_row_of_a_laboratory_file_is_lost(read, rows, sep, top, units):
    lines = ["site,y", *["-,mg/l"] * units, *(f"a,{sign}{n / 100}" for sign, n in rows)]
    table = read(top + "\n".join(lines).replace(",", sep), censored="y")
    assert table["y"].tolist() == [n / 100 for _, n in rows]
    sides = {"<": "left", "": "none", ">": "right"}
    assert table["y_status"].tolist() == [sides[sign] for sign, _ in rows]
