import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from bqr._data.files import read_table
from bqr._errors import BqrWarning

pytestmark = pytest.mark.filterwarnings("error")

CLEAN = """day,load,count,site,open
2024-01-02,1234.5,1200,North end,true
2024-01-31,-2.25,15,South,false
2024-03-04,,7,South,true
"""
EXPECTED = pd.DataFrame(
    {
        "day": pd.to_datetime(["2024-01-02", "2024-01-31", "2024-03-04"]).as_unit("us"),
        "load": [1234.5, -2.25, np.nan],
        "count": [1200, 15, 7],
        "site": ["North end", "South", "South"],
        "open": [True, False, True],
    }
)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def read(content, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, **options)

    return read


SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "white space": CLEAN.replace(",,", ",NA,")
    .replace("North end", '"North end"')
    .replace(",", " \t "),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1234", "1.234").replace("1200", "1.200"),
    "thousands spaces": GERMAN.replace("1234", "1\u202f234").replace("1200", "1\xa0200"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"').replace("1200", '"1,200"'),
    "byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac lines": CLEAN.replace("\n", "\r").strip(),
    "blank rows": "\n" + CLEAN.replace("\n", '\n\n  \n,,,,\n"","","","",""\n'),
    "title": "Loads, by site\n" + CLEAN,
    "padded title": "Loads;;;;\nExported;2024-05-06;;;\n;;;;\n" + GERMAN,
    "comments": "# a, b, c, d, e\n# f\n" + CLEAN,
    "separator line": "sep=;\n" + GERMAN,
    "trailing separators": CLEAN.replace("e\n", "e,\n"),
    "stray spaces": CLEAN.replace(",", " , "),
    "letter case": CLEAN.replace("true", "TRUE").replace("false", "fAlse").replace(",,", ",N/a,"),
    "dash for a gap": CLEAN.replace(",,", ",-,").replace("-2.25", "−2.25"),
}


@pytest.mark.parametrize("name", SAME)
def test_spellings_of_one_table(read, name):
    assert_frame_equal(read(SAME[name]), EXPECTED)


@pytest.mark.parametrize(
    "style",
    ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%d-%b-%y", "%A, %B %d, %Y"],
)
@pytest.mark.parametrize("clock", ["", " %H:%M", " %I:%M:%S %p"])
def test_date_spellings(read, style, clock):
    days = EXPECTED["day"] + pd.Timedelta("15h" if clock else "0h")
    table = read(EXPECTED.assign(day=days.dt.strftime(style + clock)).to_csv(index=False))
    assert list(table["day"]) == list(days)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["2024-01", "02/2024", "March 2024"], pd.date_range("2024", periods=3, freq="MS")),
        (
            ["2024-01-01T01:00+01:00", "2024-01-02 00:00Z"],
            pd.date_range("2024", periods=2, tz="UTC"),
        ),
        (["31/12/69", "31/12/68"], pd.to_datetime(["1969-12-31", "2068-12-31"])),
        (["01:30:00", "2 days 00:00:00"], pd.to_timedelta(["90min", "48h"])),
        (["None", "Low", "-"], ["None", "Low", "-"]),
        (["Caf\xe9", "Cafe\u0301"], ["Caf\xe9"] * 2),
        (["1,5", "2,25", "3"], [1.5, 2.25, 3]),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["12,34,567.5", "1'000"], [1234567.5, 1000]),
    ],
)
def test_kinds_of_column(read, cells, expected):
    table = read("x\ty\n" + "".join(f"{cell}\t1\n" for cell in cells))
    assert list(table["x"]) == list(expected)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("body mass\n1,5\n2,5\n", {"body mass": [1.5, 2.5]}),
        ('x\n1\nNA\n""\n\n2\n', {"x": [1, np.nan, np.nan, 2]}),
        ("x,y\nNA,NA\n1,2\n", {"x": [np.nan, 1], "y": [np.nan, 2]}),
        ("Loads, March\n\nx,y\n1,2\n3,4\n", {"x": [1, 3], "y": [2, 4]}),
        ("g y\na 1,5\nb 2,5\n", {"g": ["a", "b"], "y": [1.5, 2.5]}),
        ("x,g\n1,a;b\n2,c;d\n", {"x": [1, 2], "g": ["a;b", "c;d"]}),
        ("g,h\na,b\nc,d\n", {"g": ["a", "c"], "h": ["b", "d"]}),
        ("g,2019\na,1\nb,2\n", {"g": ["a", "b"], "2019": [1, 2]}),
        (",x\n0,5\n1,6\n", {"Unnamed: 0": [0, 1], "x": [5, 6]}),
        ('"x"\t"y"\n"a"\t5\t6\n', {"Unnamed: 0": ["a"], "x": [5], "y": [6]}),
        ("Loads by site\nx y\n1 2\n3 4\n", {"x": [1, 3], "y": [2, 4]}),
        ("# x y\n1 2\n3 4\n", {"x": [1, 3], "y": [2, 4]}),
        ('"x\n(m)",y\n1,2\n3,4\n', {"x (m)": [1, 3], "y": [2, 4]}),
        ('x,g\n1,"a\nb"\n2,"c\nd"\n', {"x": [1, 2], "g": ["a\nb", "c\nd"]}),
        ("x,y,g\n1,2\n3,4,a\n5,6\n", {"x": [1, 3, 5], "y": [2, 4, 6], "g": [np.nan, "a", np.nan]}),
    ],
)
def test_layouts(read, content, expected):
    assert_frame_equal(read(content), pd.DataFrame(expected))


@pytest.mark.parametrize(
    ("content", "option", "value", "first"),
    [
        ("x,y\n01/02/2024,1\n", "dayfirst", True, pd.Timestamp("2024-02-01")),
        ("x,y\n01/02/2024,1\n", "dayfirst", False, pd.Timestamp("2024-01-02")),
        ("x,y\n24-01-31,1\n", "dayfirst", True, pd.Timestamp("2031-01-24")),
        ("x;y\n1.234;1\n", "decimal", ",", 1234),
        ("x;y\n1.234;1\n", "decimal", ".", 1.234),
        ("x;y\n1,234;1\n", "decimal", ",", 1.234),
        ('x,y\n"1,234",1\n', "decimal", ".", 1234),
        ("x\ty\n1.234\t1\n950\t2\n", "decimal", ",", 1234),
        ("x;y\n" + "1;1\n" * 500 + "1.234;1\n", "decimal", ",", 1),
        ("x,y\n" + "1,1\n" * 500 + "refused,1\n", "missing", "Refused", 1),
        ("x,y\n007,1\n8,1\n8b,1\n", "text", "x", "007"),
        ("x,y\nr\xe9,1\n".encode("cp1252"), "encoding", "cp1252", "r\xe9"),
        ("x,y\n5,1\n".encode("utf-16-le"), "encoding", "utf-16-le", 5),
        ("Loads, March\nx,y\n5,1\n6,2\n", "skip_rows", 1, 5),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_the_message_names_the_option_that_settles_it(read, content, option, value, first):
    with pytest.raises(ValueError, match=f"{option}="):
        read(content)
    assert read(content, **{option: value})["x"][0] == first


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (",,\n", "empty"),
        ("x,y\n", "no rows"),
        ("1,2\n3,4\n", "no column names"),
        ("x,x\n1,2\n", "Several columns are named 'x'"),
        ("x,y\nrods,stone\n1,2\n3,4\n", "'rods' in data row 1.*units"),
        ("x,y\n1,2\n3,4,5\n6,7\n", "Column 3 has no name"),
        ("x,y\n1,5,2,5\n3,5,4,5\n", "Column 3 has no name"),
        ("x,y\n" + "1,2\n" * 300 + "1,2,3,4\n", "line 302"),
        ('x,y\n1,"2\n3,4\n', "unclosed quote"),
        ("x y z\n1 2 3\n4 5\n6 7 8\n", "row 2 has fewer values"),
        ("x;y\n1,5;1\n2.5;1\n", "one mark"),
        ("x,y\n$5,1\n$6,2\n", "not a plain number"),
        ("x,y\n5%,1\n6%,2\n", "not a plain number"),
        ("x,y\n31/01/2024,1\n01/31/2024,2\n", "same order"),
        ("x,y\n2024-02-30,1\n", "not a date"),
        ("x,y\n2024-02-03,1\nsoon,2\n", "'soon' in data row 2"),
        ("x,y\n2024-02-03 10:00Z,1\n2024-02-03 10:00,2\n", "time zone"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_faulty_files_are_refused(read, content, message):
    with pytest.raises(ValueError, match=rf"table\.csv.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "message", "rows"),
    [
        ("g,y\na,1\nb,2\nTotal,3\n", "summary", 2),
        ("g,y\nSouth,1\nsouth,2\n", "almost alike", 2),
        ("g,y\n5 kg,1\n6 kg,2\n", "read as labels", 2),
        ("g,y\n5,1\nlow,2\nlow,3\n", "read as labels", 3),
        ("date,y\n20240131,1\n20240201,2\n", "read as numbers", 2),
    ],
)
def test_doubtful_files_warn(read, content, message, rows):
    with pytest.warns(BqrWarning, match=message):
        assert len(read(content)) == rows


def test_missing_codes(read):
    table = read("x,y,z\n-999,-999.0,true\n1,?,?\n2,3,false\n", missing=[-999])
    assert table.isna().to_numpy().tolist() == [[1, 1, 0], [0, 1, 1], [0, 0, 0]]
    assert table["z"].dtype == "boolean"


@pytest.mark.parametrize(
    "options",
    [
        {"sep": ";;"},
        {"decimal": ";"},
        {"dayfirst": "no"},
        {"skip_rows": -1},
        {"skip_rows": 99},
        {"sheet": 0},
        {"text": ["sight"]},
        {"encoding": "utf-9"},
    ],
)
def test_a_bad_option_is_named(read, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        read(CLEAN, **options)


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", "t.parquet"])
def test_missing_and_damaged_files(tmp_path, name):
    with pytest.raises(ValueError, match="no file"):
        read_table(tmp_path / name)
    (tmp_path / name).write_bytes(b"PK\x03\x04\xff\xfe")
    with pytest.raises(ValueError, match="Save it"):
        read_table(tmp_path / name)


def test_workbooks(tmp_path):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"Notes": ["Checked"]}).to_excel(book, sheet_name="notes", index=False)
        EXPECTED.to_excel(book, sheet_name="loads", index=False, startrow=2, startcol=1)
        book.sheets["loads"]["A1"] = "Loads"
    assert_frame_equal(read_table(path.rename(tmp_path / "BOOK.XLSX")), EXPECTED)

    with pd.ExcelWriter(path) as book:
        EXPECTED.to_excel(book, sheet_name="loads", index=False)
        pd.DataFrame({"x": [1.234, "1.234,5"]}).to_excel(book, sheet_name="mixed", index=False)
    with pytest.raises(ValueError, match=r"'loads', 'mixed'.*sheet="):
        read_table(path)
    with pytest.raises(ValueError, match="Did you mean 'loads'"):
        read_table(path, sheet="load")
    assert_frame_equal(read_table(path, sheet="loads"), EXPECTED)
    assert list(read_table(path, sheet=1, decimal=",")["x"]) == [1.234, 1234.5]


def test_parquet(tmp_path):
    stored = EXPECTED.assign(
        day=[datetime.date(2024, *day) for day in [(1, 2), (1, 31), (3, 4)]],
        load=[Decimal("1234.500"), Decimal("-2.250"), None],
    )
    stored.set_index("day").to_parquet(tmp_path / "t.parquet")
    assert_frame_equal(read_table(tmp_path / "t.parquet"), EXPECTED)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    cents=st.lists(st.tuples(*[st.integers(-(10**10), 10**10)] * 2), min_size=1, max_size=8),
    sep=st.sampled_from(",;\t| "),
    marks=st.sampled_from([",.", ".,", " ,", "'."]),
    title=st.sampled_from(["", "Report\n", "Report of 2024, part 2\n\n"]),
)
def test_numbers_survive_any_convention(read, cents, sep, marks, title):
    table = pd.DataFrame(cents, columns=["x", "y"]) / 100
    written = table.map(lambda value: f"{value:,.2f}".translate(str.maketrans(",.", marks)))
    assert_frame_equal(read(title + written.to_csv(sep=sep, index=False)), table, rtol=1e-14)
