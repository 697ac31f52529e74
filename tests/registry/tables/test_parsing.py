from datetime import UTC, datetime

import pyarrow as pa
import pytest
from table_files import block_of, listed, read, refusal

from tpuexp.registry.tables.names import match_columns
from tpuexp.registry.tables.options import ReadOptions
from tpuexp.registry.tables.parse.columns import Column, Conventions
from tpuexp.registry.tables.parse.numbers import is_number

UNKNOWN = Conventions()


def numbers(*texts, separator=",", fallback=UNKNOWN, **keys):
    return listed(
        Column(block_of(separator, x=texts), "x", ReadOptions(**keys), fallback).numbers()
    )


def dates(*texts, fallback=UNKNOWN, **keys):
    seconds = listed(Column(block_of(x=texts), "x", ReadOptions(**keys), fallback).dates())
    moments = [s if s is None else datetime.fromtimestamp(s, UTC) for s in seconds]
    return [m and m.strftime("%Y-%m-%d %H:%M:%S").removesuffix(" 00:00:00") for m in moments]


def test_number_formats():
    formats = {
        "1,234.5": 1234.5,
        "1.234,5": 1234.5,
        "1 234,5": 1234.5,
        "1'234.5": 1234.5,
        "12,34,567": 1234567,
        "$12": 12,
        "-$12": -12,
        "12,5 €": 12.5,
        "12 %": 12,
        "(12)": -12,
        "12.5-": -12.5,
        "\u221212": -12,
        "+.5": 0.5,
        "1e-3": 0.001,
        "1,5E+2": 150,
        "\uff0d\uff11\uff12\uff0e\uff15": -12.5,
    }
    assert {text: numbers(text)[0] for text in formats} == formats
    assert numbers(*formats) == list(formats.values())
    assert not is_number(pa.array(list(formats))).false_count


@pytest.mark.parametrize("text", ["about 39", "1,2,3", "10²", "0x10", "1-2", "-5-", "12 kg"])
def test_an_invalid_number_is_reported_with_its_line_and_the_keys_to_set(text):
    message = refusal(read(f'a,b\n1,x\n\n"{text}",y\n').numbers, "a")
    for part in (text, "line 4 of data.csv", "problem.blanks=", "problem.features.a.type="):
        assert part in message


def test_a_mark_before_three_digits_is_decided_by_the_column_then_the_others_then_training():
    assert numbers("1,234", "2.5") == [1234, 2.5]
    assert numbers("1,234", "2,5") == [1.234, 2.5]
    assert numbers("1.234", "2,5") == [1234, 2.5]
    assert read("a;b\n1.234;2,5\n").numbers("a") == [1234]
    assert numbers("1,234", fallback=Conventions(decimal="comma")) == [1.234]
    assert numbers("1.234") == [1.234]


@pytest.mark.parametrize(
    ("text", "separator", "point", "comma"),
    [("1,234", ",", 1234, 1.234), ("1.234", ";", 1.234, 1234)],
)
def test_an_ambiguous_number_needs_the_decimal_key(text, separator, point, comma):
    assert "problem.decimal=comma" in refusal(numbers, text, separator=separator)
    assert numbers(text, separator=separator, decimal="point") == [point]
    assert numbers(text, separator=separator, decimal="comma") == [comma]


def test_a_key_that_the_column_contradicts_is_refused():
    assert "problem.decimal=point" in refusal(numbers, "48.1234", "48.123", decimal="comma")
    message = refusal(dates, "01/13/2024", "01/02/2024", date_order="day_first")
    assert "problem.date_order=month_first" in message


def test_date_formats():
    days = ["2024-01-31", "2024/1/31", "31.01.2024", "31.01.24", "1/31/24", "31-Jan-24", "20240131"]
    days += ["Jan 31, 2024", "Wednesday, 31st January 2024", "2024年1月31日"]
    assert dates(*days) == ["2024-01-31"] * len(days)
    times = ["2024-01-31T21:30:00Z", "2024-01-31 22:30+01:00", "1/31/2024 9:30 PM", "20240131T2130"]
    times += ["Wed Jan 31 21:30:00 UTC 2024", "Wed, 31 Jan 2024 16:30:00 -0500"]
    assert dates(*times) == ["2024-01-31 21:30:00"] * len(times)
    assert dates("2024-04", "Apr 2024", "2024Q2", "4/2024") == ["2024-04-01"] * 4
    assert dates("13/1/68", "13/1/69", "-") == ["2068-01-13", "1969-01-13", None]


def test_the_order_of_day_and_month_is_never_guessed():
    assert dates("01/02/2024", "13/02/2024")[0] == "2024-02-01"
    assert dates("01/02/2024", "02/13/2024")[0] == "2024-01-02"
    assert dates("01/02/2024", fallback=Conventions(date_order="day_first")) == ["2024-02-01"]
    assert dates("01.02.2024") == ["2024-02-01"]
    assert dates("01.02.2024", date_order="month_first") == ["2024-01-02"]
    assert "problem.date_order=" in refusal(dates, "01/02/2024")
    assert "both orders" in refusal(dates, "01/02/2024", "13/02/2024", "02/13/2024")


@pytest.mark.parametrize("text", ["2023-02-29", "31/04/2024", "13/13/2024", "45322", "soon"])
def test_an_invalid_date_is_reported(text):
    assert f"'{text}' in the column x, at row 2, is not a date" in refusal(
        dates, "2024-01-01", text
    )


def test_numbers_have_more_missing_markers_than_words():
    texts = ["NA", "?", "null", "None", "-", "Na", "#DIV/0!"]
    assert numbers(*texts, "inf", "1") == [None] * 8 + [1]
    assert read("\n".join(["x", *texts]), ["x"]).texts("x") == [None] * 3 + texts[3:]


def test_keys_add_and_remove_missing_markers():
    assert numbers("-999", "-999.0", "-999,00", "-9990", blanks=["-999"]) == [None] * 3 + [-9990]
    assert read("x,y\nNA,1\nEU,2\n", not_blanks=["na"]).texts("x") == ["NA", "EU"]


def test_a_name_is_found_in_another_case_or_spacing_unless_two_fit():
    columns = ["PassengerId", "fare paid", "x_11", "Age", "AGE"]
    names = ["passenger id", "Fare-Paid", "x_1_1", "AGE", "age"]
    found = list(map(match_columns(names, columns).get, names))
    assert found == ["PassengerId", "fare paid", None, "AGE", None]
