"""Small tables for the table and forecast problems."""

import csv
import datetime
import random
from pathlib import Path

import numpy as np

from tpuexp.registry.features.floats import unpack_rows

from samples import records_of

WORDS = [
    "the",
    "a",
    "this",
    "that",
    "very",
    "quite",
    "film",
    "plot",
    "cast",
    "was",
    "seems",
    "is",
    "rather",
    "overall",
    "story",
    "end",
]


def save_table(path, rows, **dialect):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return Path(path)


def table(path, target):
    return "problem=table", f"problem.path={path}", f"problem.target={target}"


def mixed_rows(count, seed=0):
    """A column of each type that is written as text, and targets that follow from them."""
    random = np.random.default_rng(seed)
    rows = []
    for number in range(count):
        size, colour = round(random.normal(50, 10), 2), random.choice(["red", "green", "blue"])
        mood, point = random.choice(["good", "awful"]), random.normal(size=3).round(2)
        tags = [tag for tag in ("cheap", "new", "rare") if random.random() < 0.5]
        rows.append(
            {
                "order_id": f"{seed}{number:04d}",
                "size": size if number % 10 else "",
                "colour": colour,
                "member": random.choice(["Yes", "No"]),
                "day": datetime.date(2024, 1, 1) + datetime.timedelta(int(random.integers(400))),
                "review": " ".join([*random.choice(WORDS, 5), mood, f"w{random.integers(9999)}"]),
                "tags": "|".join(tags),
                "point": " ".join(map(str, point)),
                "history": " ".join(map(str, random.normal(size=random.integers(3, 9)).round(2))),
                "price": round(1e6 + 1000 * point[0] + 2000 * (colour == "red"), 1),
                "liked": "Ja" if mood == "good" else "Nein",
                "labels": ",".join(f"is_{tag}" for tag in tags),
                "mirror": " ".join(map(str, -100 * point[:2])),
            }
        )
    return rows


def stored(split, name):
    """What the shards hold of one feature, in order."""
    return [record[f"values/{name}"][0] for record in records_of(split)]


def stored_numbers(split, name):
    import pyarrow as pa

    return unpack_rows(pa.array(stored(split, name), pa.binary()))


def shop_rows(count, seed):
    """Each fold has its own scale of `x`, and its own rare values of `city`."""
    random = np.random.default_rng(seed)
    rows = []
    for number in range(count):
        x, z, city = random.normal(50, 10), random.normal(), int(random.geometric(0.06))
        signal = (x - 50) / 10 + 2 * (z > 0.5) + (city == 1)
        rows.append(
            {
                "id": f"{seed}-{number}",
                "x": round(x, 2) if number % 7 else "",
                "z": round(z, 2),
                "city": f"city {city}",
                "bought": "yes" if signal + random.normal() > 1 else "no",
                "spent": round(100 + 20 * signal + random.normal(0, 5), 1),
            }
        )
    return rows


def sales_rows(days, sizes=(5, 50, 5000), seed=0):
    """Daily sales of shops of very different sizes, higher on a Saturday, in a sale or a fair."""
    random, rows = np.random.default_rng(seed), []
    for number in range(days):
        day = np.datetime64("2024-01-01") + number
        for size in sizes:
            sale, event = int(random.random() < 0.25), random.choice(["", "", "", "fair"])
            factor = (1 + 0.3 * (number % 7 == 5)) * (1 + sale) * (1 + 0.5 * (event == "fair"))
            sold = round(size * factor * random.uniform(0.9, 1.1), 2)
            kind = "kiosk" if size < 100 else "store"
            rows.append(
                {"day": day, "shop": f"s{size}", "kind": kind, "sale": sale, "event": event}
                | {"sold": sold}
            )
    return rows


def shop_forecast(days, path="sales.csv"):
    save_table(path, sales_rows(days))
    return (
        *("problem=forecast", f"problem.path={path}", "problem.target=sold", "problem.group=shop"),
        *("problem.known=[sale,event]", "problem.static=kind", "problem.horizon=3"),
        "problem.quantiles=[0.1,0.5,0.9]",
    )


def tagged_sentences(count, seed=0):
    """Pairs of tokens and tags. A person may have two names, and some tokens look like syntax."""
    draw = random.Random(seed)
    others = ["the", "saw", "#", '"', ",", "NA", "it's", "[", "café", "\\", "1", "None"]
    phrases = [([word], ["O"]) for word in others]
    phrases += [([name], ["B-place"]) for name in ("Oslo", "Lima", "Pune")]
    phrases += [([name, "Lee"], ["B-person", "I-person"]) for name in ("Ann", "Raj")]
    chosen = (draw.choices(phrases, k=draw.randint(2, 6)) for _ in range(count))
    return [tuple([item for part in own for item in part[i]] for i in (0, 1)) for own in chosen]


def as_conll(sentences):
    lines = ([f"{a}\t{b}\n" for a, b in zip(*pair, strict=True)] for pair in sentences)
    return "".join("".join(own) + "\n" for own in lines)
