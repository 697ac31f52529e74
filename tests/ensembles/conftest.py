import pytest

from commands import tpuexp
from made_tables import save_table, shop_rows, table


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
