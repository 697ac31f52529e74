import numpy as np
import pytest

from commands import tpuexp
from made_tables import save_table, table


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


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """A folder with train.csv and test.csv, and a function that gives a problem on them."""
    folder = tmp_path_factory.mktemp("shop")
    save_table(folder / "train.csv", shop_rows(180, 0))
    save_table(folder / "test.csv", shop_rows(60, 1))

    def problem(target="bought"):
        paths = *table(folder / "train.csv", target), f"problem.test_path={folder / 'test.csv'}"
        return *paths, "problem.inputs=[x,z,city]"

    return folder, problem


@pytest.fixture(scope="session")
def folded(shop):
    """Two runs on the same two folds: a linear model and trees. Tests must not change them."""
    folder, problem = shop
    models = {
        "linear": ["model=linear", "hparams.epochs=3", "hparams.learning_rate=0.1"],
        "trees": ["model=boosted_trees", "model.num_iterations=20", "model.num_leaves=4"],
    }
    for name, model in models.items():
        tpuexp(*problem(), "problem.folds=2", *model, f"out={folder / name}").succeeded()
    return folder / "linear", folder / "trees"
