"""Known and static columns, quantiles, backtests and the seasonal naive forecast."""

import json
from pathlib import Path

import numpy as np
import pytest

from tpuexp import Features, load

from commands import planned, prepared, result_of, rows_of, tpuexp
from made_tables import sales_rows, save_table, shop_forecast, stored_numbers
from samples import ids_of

DAYS = 200
QUANTILES = "sold_q0.1", "sold_q0.5", "sold_q0.9"
TREES = "model=boosted_trees", "model.num_iterations=60", "model.learning_rate=0.2"


def with_blank_end(rows, days=3):
    return [*rows[: -3 * days], *(row | {"sold": ""} for row in rows[-3 * days :])]


def test_examples_hold_the_known_future_the_naive_forecast_and_the_unit_of_mase():
    data = prepared(*shop_forecast(60), "problem.backtests=2", "problem.seasons=[7]")
    rows = [row for row in sales_rows(60) if row["shop"] == "s50"]
    test, season = data.splits["test"], data.features.notes["naive_seasons"]["sold"]
    steps = [example.split(Features.step_separator) for example in ids_of(test)]
    at = [own[0] for own in steps].index(f"s50\x1f{rows[54]['day']}")
    assert len(steps) == 6 and steps[at + 1][-1] == f"s50\x1f{rows[-1]['day']}"
    assert stored_numbers(test, "future_sale")[at].tolist() == [r["sale"] for r in rows[54:57]]
    fairs = [row["event"] == "fair" for row in rows[54:57]]
    assert stored_numbers(test, "future_event=fair")[at].tolist() == fairs
    sold = np.array([row["sold"] for row in rows])
    naive = sold[47:50] if season == 7 else [sold[53]] * 3
    unit = np.abs(sold[season:54] - sold[: 54 - season]).mean()
    np.testing.assert_allclose(stored_numbers(test, "sold")[at], [*sold[54:57], *naive, unit])


def test_columns_of_yes_and_no_are_used_and_others_are_named(notices):
    rows = [row | {"open": "yes" if row["sale"] else "no"} for row in sales_rows(40)]
    path = save_table("sales.csv", rows)
    data = prepared(
        "problem=forecast", f"problem.path={path}", "problem.target=sold", "problem.group=shop"
    )
    split = data.splits["train"]
    np.testing.assert_equal(stored_numbers(split, "past_open"), stored_numbers(split, "past_sale"))
    assert any(notice.startswith("Left out kind, event") for notice in notices)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("problem.known=sold", "both problem.target and problem.known"),
        ("problem.known=sail", "sale"),
        ("problem.backtests=9", "room for 6"),
        ("problem.backtests=2 problem.test_fraction=0.1", "Keep one"),
        ("problem.quantiles=[50]", "problem.quantiles"),
        ("problem.end=soon", "a date such as"),
        ("problem.end=2020-01-01", "No row lies before"),
        ("problem.data_rules=1", "version 0.1"),
    ],
)
def test_mistakes_are_refused(override, words):
    tpuexp("prepare", *shop_forecast(40), *override.split()).refused(words)


@pytest.mark.slow
def test_only_a_forecast_has_the_forecaster_in_its_portfolio():
    forecast = shop_forecast(40)
    table = "problem=table", "problem.path=sales.csv", "problem.target=sold"
    (own,), (other,) = (planned(*data, "search=portfolio") for data in (forecast, table))
    assert {"forecaster", "boosted_trees"} <= {recipe["model"] for recipe in own.portfolio.recipes}
    assert "forecaster" not in str(other.portfolio.recipes) and not other.portfolio.left_out


@pytest.mark.slow
@pytest.mark.ensembles
def test_a_portfolio_of_trees_gives_the_naive_score_once_and_no_more_epochs(worker_thread):
    recipes = f"search.portfolio=['{' '.join(TREES)}','model=boosted_trees model.num_iterations=9']"
    search = "search=portfolio", recipes, "search.workers=1"
    told = tpuexp(*shop_forecast(40), *search, "out=s").succeeded().out
    assert told.count("The seasonal naive forecast has") == 1 and "more epochs" not in told


@pytest.mark.slow
@pytest.mark.parametrize("model", [("hparams.epochs=1", "model.depth=1"), TREES])
def test_the_first_backtest_does_not_change_with_its_future(model):
    arguments = *shop_forecast(50), "problem.backtests=2", *model
    rows, forecasts = sales_rows(50), []
    later = [row | {"sold": -9 * row["sold"]} for row in rows[-18:-9]]
    latest = [row | {"sold": 1e6, "sale": 7, "event": "new"} for row in rows[-9:]]
    for run, data in {"same": rows, "changed": [*rows[:-18], *later, *latest]}.items():
        save_table("sales.csv", data)
        tpuexp(*arguments, f"out={run}").succeeded()
        tpuexp("predict", run, "-o", "p.csv").succeeded()
        forecasts.append(rows_of("p.csv"))
    assert forecasts[0][::2] == forecasts[1][::2] and forecasts[0][1::2] != forecasts[1][1::2]


@pytest.mark.slow
@pytest.mark.reports
@pytest.mark.parametrize(("model", "most"), [((), 0.3), (TREES, 0.35)])
def test_each_shop_is_forecast_on_its_own_scale_with_its_sales_and_with_bands(model, most):
    told = tpuexp(*shop_forecast(DAYS), *model, "problem.backtests=10", "out=run").succeeded().out
    result = result_of("run")
    test, naive = result["metrics"]["test"], result["baseline"]["test"]
    assert test["mase"] < most < 0.7 < naive["mase"] and "test naive" in told
    assert 0.65 < test["coverage"] < 0.97 and "loses" not in told

    rows = sales_rows(DAYS + 3)
    tpuexp(
        "predict", "run", save_table("new.csv", with_blank_end(rows)), "--long", "-o", "p.csv"
    ).succeeded()
    forecasts = {(row["shop"], row["day"]): row for row in rows_of("p.csv")}
    assert len(forecasts) == 9 and list(rows_of("p.csv")[0]) == ["shop", "day", "sold", *QUANTILES]
    for row in rows[-9:]:
        own = forecasts[row["shop"], str(row["day"])]
        assert float(own["sold"]) == pytest.approx(row["sold"], rel=0.35)  # a sale doubles it
        low, median, high = (float(own[name]) for name in QUANTILES)
        assert low <= median == float(own["sold"]) <= high and low < high
    tpuexp("predict", "run", "sales.csv", "-o", "p.csv").refused("needs sale, event", "blank sold")
    tpuexp("predict", "run", "--split", "validation", "--long", "-o", "p.csv").refused("Give DATA")

    tpuexp("predict", "run", "--long", "-o", "p.csv").succeeded()
    truth = {(row["shop"], str(row["day"])): row["sold"] for row in rows}
    backtests = rows_of("p.csv")
    true = np.array([truth[row["shop"], row["day"]] for row in backtests])
    bands = np.array([[float(row[name]) for name in QUANTILES] for row in backtests])
    errors, levels = true[:, None] - bands, np.array([0.1, 0.5, 0.9])
    assert len(backtests) == 90
    assert test["wape"] == pytest.approx(np.abs(errors[:, 1]).sum() / true.sum(), rel=1e-3)
    assert test["pinball"] == pytest.approx(
        np.maximum(errors * levels, errors * (levels - 1)).mean(), rel=1e-3
    )
    assert test["coverage"] == pytest.approx(
        np.mean((errors[:, 0] >= 0) & (errors[:, 2] <= 0)), abs=0.03
    )
    run = load("run")
    assert [row["day"] for row in run.predict(long=True)] == [row["day"] for row in backtests]
    assert run.predict(long=True, frame=True).shape == (90, 6)
    page = Path("run/report.html").read_text()
    assert "Error by series" in page and "lowest to highest quantile" in page


@pytest.mark.slow
@pytest.mark.parametrize("model", ["forecaster", "mlp", "boosted_trees"])
def test_counts_are_never_negative_and_a_loss_to_the_naive_forecast_is_told(model):
    random = np.random.default_rng(0)
    days = np.datetime64("2024-01-01") + np.arange(150)
    # Training sees noise, and validation a week that repeats exactly.
    counts = [
        *(random.poisson(1, 110) + 9 * (np.arange(110) % 7 == 0)),
        *np.resize([0, 30, 0, 0, 5, 0, 0], 40),
    ]
    path = save_table("s.csv", [{"day": d, "n": n} for d, n in zip(days, counts, strict=True)])
    arguments = "problem=forecast", f"problem.path={path}", "problem.target=n", "problem.horizon=2"
    quick = "model.num_iterations=20" if model == "boosted_trees" else "hparams.epochs=2"
    told = (
        tpuexp(*arguments, f"model={model}", quick, "problem.features.n.loss=mse", "out=run")
        .succeeded()
        .out
    )
    assert "loses to the seasonal naive forecast" in " ".join(told.split())
    tpuexp("predict", "run", "--split", "train", "-o", "p.csv").succeeded()
    assert min(float(value) for row in rows_of("p.csv") for value in row["n"].split()) >= 0
    below = save_table("below.csv", [{"day": day, "n": -2} for day in days])
    ended = tpuexp("predict", "run", below, "-o", "p.csv").succeeded()
    assert "150 values of n are negative" in ended.out + ended.err


@pytest.mark.slow
def test_an_ensemble_with_quantiles_is_served_from_its_savedmodel_as_predict_gives_it():
    from tpuexp.deploy.serving.service import service_loader

    tpuexp(*shop_forecast(60), *TREES, "problem.window=7", "out=trees").succeeded()
    tpuexp(*shop_forecast(60), "hparams.epochs=20", "problem.window=14", "out=net").succeeded()
    tpuexp("ensemble", "trees", "net", "-o", "both").succeeded()
    assert len(result_of("both")["members"]) == 2
    rows = sales_rows(63)
    tpuexp(
        "predict", "both", save_table("new.csv", with_blank_end(rows)), "-o", "p.csv"
    ).succeeded()
    tpuexp("export", "both", "--format", "savedmodel", "-o", "saved").succeeded()
    own = [row for row in rows if row["shop"] == "s50"]
    request = {"shop": "s50", "kind": "kiosk", "day": str(own[60]["day"])}
    request |= {f"past_{name}": [row[name] for row in own[:60]] for name in ("sold", "sale")}
    request["future_sale"] = [row["sale"] for row in own[60:]]
    request["future_event=fair"] = [int(row["event"] == "fair") for row in own[60:]]
    service = service_loader("saved", "cpu", 1)()
    (answer,) = service.predict(service.parse([json.loads(json.dumps(request))], ["it"]))
    wanted = next(row for row in rows_of("p.csv") if row["shop"] == "s50")
    for name in ("sold", *QUANTILES):
        assert answer[name] == pytest.approx(list(map(float, wanted[name].split())), abs=0.01)
