"""Tables as people save them."""

import gzip
from datetime import UTC, date, datetime, time

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from periop.feeds.tabular import Dialect, read_table
from periop.schemas.record import InvalidInput, instant


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def read(content, name="t.csv", **dialect):
        path = tmp_path_factory.mktemp("table") / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, ["id", "x"], Dialect(**dialect))

    return read


def column(*cells, separator=","):
    return f"id{separator}x\n" + "".join(f'a{separator}"{cell}"\n' for cell in cells)


def utc(*parts):
    return instant(datetime(*parts, tzinfo=UTC))


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("id,x\n007,1.5\nb,1200", [2, 3]),
        ("\ufeffID ; X \r\n007;1,5\r\n;\r\n  \r\nb;1.200\r\n", [2, 5]),
        ("Theatre log, June\r\r x\tnote\tId\t\r1.5e0\t\t007\t\r1 200\t\tb\r", [4, 5]),
        ('sep=|\n"id"| "x"\n007| 1.5\nb|1,200\nTotal|1201.5\n', [3, 4]),
    ],
)
def test_layouts_give_the_same_table_with_true_row_numbers(read, content, rows):
    table = read(content)
    assert table.texts("id") == ["007", "b"]
    assert table.numbers("x").strict().tolist() == [1.5, 1200]
    assert table.rows.tolist() == rows


def test_every_kind_of_file(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this export"])
    sheet = book.create_sheet("Cases")
    naive = [datetime.fromisoformat(text) for text in ("2024-06-03 00:00", "2024-06-04 08:05:30")]
    for row in (["id", "x", "at", "day", "clock"], [7, 1.234, naive[0], date(2024, 6, 3), time(0, 0)]):
        sheet.append(row)
    sheet.append([8, None, naive[1], date(2024, 6, 4), time(8, 5, 30)])
    book.save(tmp_path / "t.xlsx")
    pq.write_table(pa.table({"id": [7, 8], "x": [1.234, None], "at": naive}), tmp_path / "t.parquet")
    text = gzip.compress(b"id,x,at\n7,1.234,2024-06-03 00:00\n8,NA,2024-06-04T08:05:30")
    files = [read_table(tmp_path / name, ["id", "x"]) for name in ("t.xlsx", "t.parquet")]
    expected = [utc(2024, 6, 2, 23), utc(2024, 6, 4, 7, 5, 30)]
    for table in (*files, read(text, "t.CSV.GZ")):
        assert table.texts("id") == ["7", "8"]
        np.testing.assert_equal(table.numbers("x").strict(), [1.234, np.nan])
        assert table.times("at", "Europe/London").strict().tolist() == expected
    assert files[0].times(("day", "clock"), "Europe/London").strict().tolist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n1,2", "no header row"),
        ("id,x\né,1".encode("cp1252"), "set encoding"),
        ('id,x\n"a,1\nb,2\n', "quote left open"),
        ("id,X,X\na,1,2\n", "2 columns named"),
        (column("1,250"), r"could be 1250 or 1.25 \(.*row 2\): set decimal"),
        (column("1.250", separator=";"), "could be 1.25 or 1250"),
        (column("1.250", "3,5"), "could be 1.25 or 1250"),
        (column("2", "", "about 3"), r"'about 3' is not a number \(.*row 4\)"),
        (column("inf"), "not a number"),
        (column("1e999"), "not a number"),
        (column("10²"), "not a number"),
        (column("10⁹"), "not a number"),
        (column("2₂"), "not a number"),
    ],
)
def test_what_cannot_be_read_is_named(read, content, message):
    with pytest.raises(InvalidInput, match=message):
        read(content).numbers("x").strict()


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.csv.gz"])
def test_a_damaged_file_is_refused(read, name):
    with pytest.raises(InvalidInput, match="cannot be read"):
        read("id,x\n", name)


def test_a_row_with_too_many_cells_is_set_aside(read):
    table = read("id,x\na,1,5\nb,2")
    assert (table.texts("id"), [fault.row for fault in table.skipped]) == (["b"], [2])


def test_a_missing_word_with_a_no_break_space(read):
    assert read(column("a", "Not\u00a0recorded"), missing=("not recorded",)).texts("x") == ["a", None]


def test_words_that_only_look_missing(read):
    table = read(column("None", "NA", "-1"), missing=("-1",))
    assert table.texts("x") == ["None", None, None]
    assert table.texts("x", verbatim=True)[1] == "NA"


@given(
    st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=5),
    st.sampled_from([",.", ".,", " ,", "'."]),
)
def test_numbers_read_back_in_any_locale(read, cents, marks):
    cells = [f"{n / 100:,.2f}".translate(str.maketrans(",.", marks)) for n in cents]
    assert read(column(*cells)).numbers("x").strict().tolist() == [n / 100 for n in cents]


@given(
    st.datetimes(datetime.fromisoformat("1971-01-01"), datetime.fromisoformat("2060-01-01")),
    st.sampled_from(
        [
            "%Y-%m-%dT%H:%M:%S", "%Y/%m/%d %H:%M:%S", "%d.%m.%Y %H:%M:%S", "%d %b %Y %I:%M:%S %p",
            "%B %d, %Y, %H:%M:%S", "%d-%b-%y %H:%M:%S.000", "%Y%m%d%H%M%S", "%m/%d/%y %I:%M:%S%p",
        ]
    ),
)  # fmt: skip
def test_times_read_back_in_any_spelling(read, moment, spelling):
    table = read(
        column(moment.strftime(spelling)), dates="month-first" if "%m/%d/" in spelling else "day-first"
    )
    assert table.times("x", "UTC").strict().tolist() == [instant(moment.replace(microsecond=0, tzinfo=UTC))]


@given(st.text('ab ,;"\n\r\t\0.-:/019eT+Z', max_size=60))
def test_no_text_crashes_the_reader(read, text):
    try:
        table = read("id,x\n" + text)
        assert len(table.numbers("x").values) == len(table.times("x", "UTC").values) == len(table)
    except InvalidInput as error:
        assert "t.csv" in error.message


def test_day_or_month_first_is_shown_by_the_table_or_asked_for(read):
    with pytest.raises(InvalidInput, match=r"'03/06/2024' could be day-first or month-first \(.*row 2\)"):
        read(column("03/06/2024 08:00")).times("x", "UTC")
    with pytest.raises(InvalidInput, match="day-first or month-first"):
        read(column("03/06/2024 08:00", "13/06/2024 08:00", "06/13/2024 08:00")).times("x", "UTC")
    assert read(column("03/06/2024 08:00", "13/06/2024 08:00")).times("x", "UTC")[0][0] == utc(2024, 6, 3, 8)
    assert read("id,x\n6/13/2024,03/06/2024 08:00").times("x", "UTC")[0][0] == utc(2024, 3, 6, 8)


def test_offsets_serial_numbers_and_bare_dates(read):
    table = read(column("2024-06-03 08:00+05:30", "2024-06-03T08:00:00.25Z", "45446.25", "2024-06-03"))
    expected = [utc(2024, 6, 3, 2, 30), utc(2024, 6, 3, 8) + 250, utc(2024, 6, 3, 5), utc(2024, 6, 3, 23) - 1]
    assert table.times("x", "Europe/London", end_of_day=True).strict().tolist() == expected
    assert [fault.cause for fault in table.times("x", "UTC").faults] == ["x '2024-06-03' has no time of day"]
    with pytest.raises(InvalidInput, match=r"row 4\): set timezone"):
        table.times("x", None)


def test_times_that_are_none_or_two_are_faults(read):
    cells = "2024-10-27 01:30", "2024-03-31 01:30", "2024-02-30 08:00", "2024-06-03 25:00", "n/a", "08:00"
    values, faults = read(column(*cells)).times("x", "Europe/London")
    assert np.isnan(values).all()
    assert [(f.row, "clocks changed" in f.cause) for f in faults] == [
        (2, True), (3, True), (4, False), (5, False), (7, False),
    ]  # fmt: skip


def test_a_long_table_is_read_as_one(read):
    """Only the last rows show the order of dates and the decimal mark, and rows keep their numbers."""
    rows = [f"{n};1,250;03/06/2024 08:00" for n in range(70_000)]
    table = read("\n".join(["id;x;at", *rows, ";;", "a;2,5;13/06/2024 09:00", "b;high;never", "Total;9;"]))
    numbers, times = table.numbers("x"), table.times("at", "UTC")
    assert table.texts("id")[-3:] == ["69999", "a", "b"]
    assert numbers.values[[0, -3, -2]].tolist() == [1.25, 1.25, 2.5]
    assert times.values[[0, -3, -2]].tolist() == [utc(2024, 6, 3, 8)] * 2 + [utc(2024, 6, 13, 9)]
    assert [fault.row for fault in (*numbers.faults, *times.faults, *table.skipped)] == [
        70_004,
        70_004,
        70_005,
    ]
    assert table.columns[2].nbytes < 3 * len(table)


def test_a_table_with_no_rows(read, tmp_path):
    pq.write_table(pa.table({"id": ["a"], "x": [1.5]})[:0], tmp_path / "t.parquet")
    for table in (read("id,x\n"), read_table(tmp_path / "t.parquet", ["id", "x"])):
        assert table.texts("id") == table.numbers("x").strict().tolist() == []
        assert table.times("id", "UTC").strict().tolist() == []
