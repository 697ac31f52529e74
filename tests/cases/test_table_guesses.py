"""What is guessed about a text file is right, or else is said with the key that settles it."""

import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from table_files import as_csv, as_json_lines, read, refusal

from commands import prepared, tpuexp
from made_tables import mixed_rows, save_table, table

GAMES = ["Board Game", "Card Game", "Children's", "Puzzle"]
SETS = [list(items) for size in (1, 2, 3, 4) for items in combinations(GAMES, size)]


def saved(rows=90, **columns):
    columns = {"x": [n * 37 % 101 / 7 for n in range(rows)], "y": ["p", "q"]} | columns
    cells = [{name: c[n % len(c)] for name, c in columns.items()} for n in range(rows)]
    return save_table("t.csv", cells)


def said(path, *overrides, target="y"):
    ended = tpuexp("prepare", *table(path, target), *overrides).succeeded()
    return " ".join((ended.out + ended.err).split())


def joined(template, between, item=repr):
    return lambda items: template.replace("X", between.join(map(item, items)))


SPELLINGS = {
    "numpy": joined("[X]", " "),
    "numpy_wrapped": joined("[X]", "\n "),
    "numpy_repr": joined("array([X],\n      dtype='<U10')", ", "),
    "numpy_scalars": joined("[X]", ", ", lambda item: f"np.str_({item!r})"),
    "tuple": lambda items: repr(tuple(items)),
    "set": joined("{X}", ", "),
    "postgresql": joined("{X}", ",", lambda item: json.dumps(item) if " " in item else item),
    "spark": joined("[X]", ", ", str),
    "r": lambda items: joined("c(X)", ", ", json.dumps)(items) if items[1:] else items[0],
}


def test_labels_are_read_in_any_usual_spelling_of_a_list():
    path = saved(**{name: list(map(spell, SETS)) for name, spell in SPELLINGS.items()})
    features = prepared(*table(path, "numpy")).features.all
    found = {name: sorted(getattr(features[name], "vocabulary", ())) for name in SPELLINGS}
    assert found == dict.fromkeys(SPELLINGS, GAMES)
    assert {features[name].name for name in SPELLINGS} == {"set"}


def test_numbers_are_read_in_any_usual_spelling_of_a_list():
    forms = "{A,7}", "c(A, 7)", "array([A, 7], dtype=float32)", "[np.float64(A), np.int8(7)]"
    columns = {
        f"point_{number}": [form.replace("A", f"{n}.5") for n in range(30)]
        for number, form in enumerate(forms)
    }
    inputs = prepared(*table(saved(**columns), "y")).features.inputs
    assert [inputs[name].name for name in columns] == ["vector"] * 4
    assert [inputs[name].means[1] for name in columns] == [7] * 4


def test_values_in_brackets_are_not_lists():
    path = saved(age=["[18-25]", "[26-40]", "(none)"], band=["(0, 5]", "(5, 9]", "(9, 20]"])
    inputs = prepared(*table(path, "y")).features.inputs
    assert (inputs["age"].name, inputs["band"].name) == ("category", "category")


def test_the_separator_is_not_a_comma_inside_an_item():
    cells = ["|".join(items).replace("Card Game", "Rock, Paper") for items in SETS[1:]]
    cells += ["Rock, Paper"] * 10
    target = prepared(*table(saved(y=cells), "y")).features.outputs["y"]
    assert target.vocabulary == ["Board Game", "Children's", "Puzzle", "Rock, Paper"]


TAGS = [["a", "b"], ["a"], ["b", "c"], ["c"], ["a", "c"], ["b"], ["a", "b", "c"]]
DOUBTS = {
    "two_marks": ({"y": [f"{'|'.join(t)}, d" for t in TAGS]}, "features.y.separator=pipe"),
    "split_name": (
        {"y": [",".join(t).replace("a", "Rock,Paper") for t in TAGS]},
        "features.y.separator=comma",
    ),
    "rare_lists": ({"y": [*"abc" * 5, "a|b"]}, "features.y.type=category"),
    "broken_list": ({"y": [*map(repr, TAGS), "['a', 'b"]}, "features.y.separator=list"),
    "cut_array": ({"v": [f"[{n} 2 ... 8 9]" for n in range(30)]}, "features.v.type=text"),
    "rating": ({"y": [1, 2, 3, 4, 5]}, "features.y.type=number"),
    "target_codes": ({"y": list(range(125, 335, 7))}, "features.y.type=category"),
    "postcodes": ({"zip": [10115, 20095, 80331]}, "features.zip.type=category"),
    "phones": ({"tel": [f"555 {n}" for n in range(1000, 1030)]}, "features.tel.type=category"),
    "namibia": ({"country": ["NA", "DE", "FR"]}, "not_blanks=[NA]"),
    "rare_classes": ({"y": [f"kind {n}" for n in range(50)]}, "features.y.type=category"),
    "formulas": (
        {"mol": [f"C{n}H4{'O N S Cl Br'.split()[n % 5]}" for n in range(90)]},  # noqa: SIM905
        "features.mol.type=text",
    ),
}


@pytest.mark.parametrize(
    "case",
    [
        case if case == "two_marks" else pytest.param(case, marks=pytest.mark.slow)
        for case in DOUBTS
    ],
)
def test_a_doubtful_guess_is_said_with_the_key_that_settles_it(case):
    columns, override = DOUBTS[case]
    path, key = saved(**columns), f"problem.{override.partition('=')[0]}="
    assert key in said(path)
    assert key not in said(path, f"problem.{override}")


def test_issued_codes_are_told_from_quantities_that_repeat():
    random = np.random.default_rng(0)
    issued = np.concatenate([start + random.integers(900, size=40) for start in (4000, 118_000)])
    columns = {
        "department": random.choice(issued, 1500),
        "population": random.choice(random.lognormal(10, 1.5, 80).astype(int), 1500),
        "cents": random.choice(issued // 10 * 10 + 9, 1500),
        "week": random.choice(issued + 20_000_000, 1500),
        "visits": random.poisson(900, 1500),
        "y": random.normal(size=1500),
    }
    rows = [{name: values[row] for name, values in columns.items()} for row in range(1500)]
    data = table(save_table("t.csv", rows), "y")
    for rules, categories in [(2, ["department"]), (1, [])]:
        inputs = prepared(*data, f"problem.data_rules={rules}").features.inputs
        assert [name for name, f in inputs.items() if f.name == "category"] == categories


def test_sure_guesses_make_no_noise():
    rows = mixed_rows(90)
    for number, row in enumerate(rows):
        row |= {"label": number % 4, "games": SPELLINGS["numpy"](SETS[number % 15])}
        row |= {"city": ["Oslo", "NA", "Rome, Italy", "Bern"][number * 7 // 3 % 4]}
    text = said(save_table("t.csv", rows), target="[label,price,labels]")
    assert "problem.features" not in text
    assert "blanks" not in text


@pytest.mark.parametrize(
    "rows",
    [
        "min,1,2\nmax,3,4\nmin,5,6\nmax,2,1\nsum,7,8",
        "min,3,2\nmax,4,4\nsum,7,8",
        "Shell,0,31.5\nBP,0,12\nEsso,0,20\nTotal,0,18",
    ],
)
def test_a_last_row_that_does_not_add_up_is_data(rows):
    content, count = f"op,a,b\n{rows}\n", rows.count("\n") + 1
    assert read(content).profile.rows == count
    assert "problem.totals_row=skip" in read(content).notices
    assert read(content, totals_row="skip").profile.rows == count - 1
    assert not read(content, totals_row="keep").notices


@pytest.mark.parametrize(
    "rows",
    [
        "a;1;2\nb;3;4\nTotal;4;6",
        "a;1.200;0,5\nb;900;1,25\nSumme;2.100;1,75",
        "a;33;2\nb;33;4\nc;33;6\n合計;100;4",
        "a;1;9\nb;2;1\nc;3;1\nd;4;1\ne;NA;1\nf;5;1\nTotal;15;0.7",
        "a;1;2\nb;3;4\nTotal;4;-",
    ],
)
def test_a_last_row_that_adds_up_is_skipped(rows):
    content = f"shop;a;b\n{rows}\n"
    assert read(content).profile.rows == rows.count("\n")
    assert "problem.totals_row=keep" in read(content).notices
    assert read(content, totals_row="keep").profile.rows == rows.count("\n") + 1


def test_a_first_row_of_missing_values_is_not_one_of_units():
    assert read("a,b\n-,unknown\n1,2\n3,4\n5,6\n").profile.rows == 4


@pytest.mark.parametrize(
    ("encoding", "header", "words"),
    [
        ("cp1251", "город", ["Москва", "Казань", "Нижний Новгород"]),
        ("cp1251", "answer", ["да", "нет"]),
        ("cp1251", "city", ["Київ", "Львів", "Odesa"]),
        ("cp932", "都市", ["東京", "大阪", "名古屋"]),
        ("cp932", "kind", ["カメラ", "テレビ"]),
        ("gb18030", "城市", ["北京", "上海", "广州"]),
        ("koi8-r", "city", ["Москва", "Казань", "Новосибирск"]),
        ("cp1253", "city", ["Αθήνα", "Θεσσαλονίκη", "Πάτρα"]),
        ("cp1255", "city", ["ירושלים", "חיפה", "אילת"]),
        ("cp1256", "city", ["القاهرة", "دبي", "الرياض"]),
        ("cp874", "city", ["กรุงเทพ", "เชียงใหม่", "ภูเก็ต"]),
        ("cp949", "city", ["서울", "부산", "인천"]),
        ("big5", "city", ["台北", "高雄", "台中"]),
        ("cp1250", "city", ["Łódź", "Kraków", "Gdańsk", "Wrocław"]),
        ("cp1250", "city", ["Plzeň", "Přerov", "Děčín"]),
        ("cp1254", "city", ["İstanbul", "Muğla", "Eskişehir"]),
        ("cp1257", "city", ["Šiauliai", "Panevėžys", "Klaipėda"]),
        ("cp1252", "city", ["Ísafjörður", "Þórshöfn", "Reykjavík", "Höfn"]),
        ("cp1252", "word", ["però", "così", "città", "caffè", "niño", "Tromsø"]),
        ("cp1252", "word", ["història", "Còrsega", "català", "època"]),
        ("cp1252", "price (£m)", ["crème", "café", "m³", "señor"]),
        ("cp1252", "Größe", ["café", "à", "£5", "½", "€€€", "São João", "l\u2019été"]),
        ("cp1252", "word", ["é", "à", "ÄÖÜ", "äöüß"]),
    ],
)
def test_a_code_page_gives_the_right_text(encoding, header, words):
    rows = [[header, "n"], *([word, n] for n, word in enumerate(words * 3))]
    found = read(as_csv(rows).encode(encoding))
    assert found.columns().get(header) == words * 3
    assert "problem.encoding=" in found.notices


@pytest.mark.parametrize(("rows", "keys"), [(10_000, 1), (100, 100)])
def test_json_whose_keys_are_data_is_refused(rows, keys):
    records = [{"y": n % 2} | {f"k{n}_{k}": 1 for k in range(keys)} for n in range(rows)]
    message = refusal(read, as_json_lines(records))
    assert "different keys" in message
    assert "put them in a list" in message


def test_json_with_many_keys_that_rows_share_is_read():
    records = [{f"k{k}": n for k in range(n, 1100, 3)} for n in range(3)]
    assert read(as_json_lines(records)).columns()["k1099"] == [None, "1", None]


def test_a_stored_run_reads_its_file_as_it_did():
    rows = [f"{op},{n},\"['a' '{op}']\",ж{n % 2}" for n, op in enumerate(["min", "max", "avg"] * 9)]
    Path("t.csv").write_bytes("\n".join(["op,n,tags,y", *rows, "sum,7,,"]).encode("cp1251"))
    data = prepared(*table("t.csv", "y"), "problem.data_rules=1")
    assert (data.skipped, sorted(data.features.outputs["y"].classes)) == (0, ["æ0", "æ1"])
    assert sorted(data.features.inputs["tags"].vocabulary) == ["aavg", "amax", "amin"]
