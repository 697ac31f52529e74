import codecs

import pytest
from table_files import as_csv, opened, read, refusal

from tpuexp.registry.tables.read import text

CLEAN = {"city": ["Oslo", "Köln", "Rome"], "price": ["1", "2", "3"]}
ROWS = "Oslo,1\nKöln,2\nRome,3\n"
STRAY = [
    "Plain words",
    '"Opens and never closes',
    "Would be swallowed",
    'Closes much later"',
    '"Hi" she said, "bye"',
    'A 5" nail',
    '"Wholly quoted"',
]


def test_stray_quotes_in_a_tsv_swallow_no_row():
    table = read("label\tmessage\n" + "".join(f"ham\t{message}\n" for message in STRAY))
    assert table.columns()["message"] == STRAY
    assert "kept as plain text" in table.notices


@pytest.mark.real_data
def test_all_sms_messages_are_read_as_they_stand(assets):
    path = assets / "data/sms_spam/sms.tsv"
    lines = path.read_text(encoding="utf-8").rstrip("\n").split("\n")[1:]
    table = opened(path, ["label"])
    assert table.profile.rows == 5574
    assert table.columns()["message"] == [line.split("\t")[1].strip() for line in lines]


def test_a_tsv_that_is_properly_quoted_is_unquoted():
    messages = [*STRAY, "two\nlines", "a\ttab"]
    content = as_csv([["label", "message"], *(["ham", message] for message in messages)], "\t")
    assert read(content).columns()["message"] == messages


def test_two_stray_quotes_that_pair_up_are_asked_about():
    content = 'label\tmessage\nham\t"one\nspam\ttwo"\nham\tthree\n'
    assert "problem.quoting=none" in refusal(read, content)
    assert read(content, quoting="none").columns()["message"] == ['"one', 'two"', "three"]
    assert read(content, quoting="standard").columns()["message"] == ["one\nspam\ttwo", "three"]


def test_a_quote_that_never_closes_is_named():
    message = refusal(read, 'a,b\n"x, y",1\n"z,2\nw,3\n')
    assert "line 3 of data.csv is never closed" in message


@pytest.mark.parametrize(
    ("content", "notice"),
    [
        (f"Prices\nAs of May\n\ncity,price\n{ROWS}", "2 lines above the header"),
        (f"Prices, by city\ncity,price\n{ROWS}", "1 line above the header"),
        (f"city,price\n,EUR\n{ROWS}", "line 2 of data.csv, which seems to hold units"),
        (f"city,price\n{ROWS}\nTotal,6\n", "line 6 of data.csv, the last"),
        (f"city,price\n,\n{ROWS}  \n", "2 empty rows"),
        (f"city,price\n{ROWS}# the end\n", "1 comment"),
        ("city,price\nOslo,1\n\ufeffcity,price\nKöln,2\nRome,3\n", "1 repeat of the header"),
        ("city,price\nOslo,1,,\nKöln,2\nRome,3\n", "separators at the end"),
        (f"city,price\n{ROWS}".encode("cp1252"), "Windows-1252"),
    ],
)
def test_what_is_skipped_or_assumed_is_reported(content, notice):
    table = read(content, ["price"])
    assert table.columns() == CLEAN
    assert notice in table.notices


@pytest.mark.parametrize(
    "content",
    [
        f"city,price\n{ROWS}".replace("\n", "\r"),
        f"city,price\n{ROWS}".replace("\n", ",\n"),
        f"city,price\n{ROWS}".replace(",", "   "),
        f"sep=:\ncity,price\n{ROWS}".replace(",", ":"),
        f"city,price\n{ROWS}\x1a",
    ],
)
def test_rarer_dialects(content):
    assert read(content, ["price"]).columns() == CLEAN


def test_rows_that_only_resemble_units_or_totals_are_kept():
    assert read("a,b\nNA,NA\n1,2\n3,4\n").profile.rows == 3
    assert read(f"city,price\nBern,soon\n{ROWS}").profile.rows == 4
    assert read(f"city,price\nTotal,5\n{ROWS}Total,6\n").profile.rows == 5
    assert read(f"city,price\n,EUR\n{ROWS}", header_row=1).profile.rows == 4


@pytest.mark.parametrize("mark", [";", "|", "\t"])
def test_another_separator_inside_every_row_is_not_taken_for_the_file_s(mark):
    table = read("film,genres\n" + f"Up,comedy{mark}family\n" * 400)
    assert (table.profile.columns, table.profile.rows) == (["film", "genres"], 400)


def test_one_column_keeps_its_commas_and_spaces():
    assert read("price\n1,5\n2,25\n").numbers("price") == [1.5, 2.25]
    assert read("the text\nso far\nso good\n", ["the text"]).profile.columns == ["the text"]


@pytest.mark.parametrize("content", ["1,2\n3,4\n5,6\n", "5.1,setosa\n4.9,setosa\n7.0,other\n"])
def test_a_missing_header_is_asked_about(content):
    assert "problem.header_row=0" in refusal(read, content)
    table = read(content, header_row=0)
    assert (table.profile.columns, table.profile.rows) == (["column_1", "column_2"], 3)
    assert read(content, header_row=1).profile.rows == 2


def test_years_can_be_names():
    assert read("city,2023,2024\nOslo,1,2\nRome,3,4\n").profile.columns == ["city", "2023", "2024"]


def test_empty_and_repeated_names_are_made_unique():
    table = read(",a,a\n0,x,y\n1,z,w\n")
    assert table.profile.columns == ["column_1", "a", "a_2"]
    assert "column_1, a_2" in table.notices


def test_ragged_rows_are_refused_padded_or_skipped():
    content = "a,b\n1,2\n3\n5,6\n"
    message = refusal(read, content)
    assert "Line 3 of data.csv has 1 cell" in message
    assert "problem.ragged_rows=pad" in message
    assert read(content, ragged_rows="pad").columns()["b"] == ["2", None, "6"]
    assert read(content, ragged_rows="skip").columns()["b"] == ["2", "6"]
    assert "has 3 cells" in refusal(read, "a,b\n1,2\n3,4,5\n6,7\n", ragged_rows="pad")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("word", ["café", "Größe", "3 €", "São João"])
@pytest.mark.parametrize("position", [5, (1 << 16) - 4, 300_000])
def test_a_single_accented_word_is_read_wherever_it_is(position, word, encoding):
    table = read(f"BMW\n{'x' * (position - 5)}\n{word}\n".encode(encoding), header_row=1)
    assert table.columns()["BMW"][-1] == word
    assert ("was read as Windows-1252" in table.notices) == (encoding == "cp1252")


def test_a_line_in_a_second_encoding_is_named():
    content = "a,b\nKöln,1\n".encode() + "Köln,2\n".encode("cp1252")
    assert "Line 3 of data.csv is not utf-8 text" in refusal(read, content)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_the_key_utf_16_covers_both_byte_orders(encoding):
    assert read(f"city,price\n{ROWS}".encode(encoding), encoding="utf-16").columns() == CLEAN


def test_another_encoding_is_named_by_its_key():
    content = "a,b\n東京、,1\n".encode("shift_jis")
    assert "problem.encoding=" in refusal(read, content, data_rules=1)
    assert read(content, encoding="shift_jis").columns()["a"] == ["東京、"]
    assert "data.csv" in refusal(read, "a,b\n".encode("utf-32-le"), encoding="utf-32")
    assert "Did you mean utf-16" in refusal(read, content, encoding="utf-61")
    assert "cut short" in refusal(read, codecs.BOM_UTF16_LE + b"a\0,\0b")


@pytest.mark.parametrize(
    ("keys", "word"), [({"separator": "::"}, "separator"), ({"header_row": 9}, "header_row")]
)
def test_an_impossible_key_is_refused(keys, word):
    assert f"problem.{word}=" in refusal(read, "a,b\n1,2\n", **keys)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("size", [1, 7, 64])
def test_where_a_chunk_ends_changes_neither_cells_nor_places(monkeypatch, size, encoding):
    monkeypatch.setattr(text, "CHUNK_LENGTH", size)
    notes = ["é€", 'two\r\n"lines"', "plain", "a,b"] * 3
    table = read(as_csv([["n", "note"], *enumerate(notes)], newline="\r\n").encode(encoding))
    assert table.columns()["note"] == [note.replace("\r", "") for note in notes]
    assert table.blocks()[0].locate(11) == "line 16 of data.csv"


def test_a_title_is_found_above_rows_that_are_nearly_empty():
    assert read("Sales\na,b,c\n,,1\n,,2\n,,3\n").profile.columns == ["a", "b", "c"]
