"""The hparams, from Ludwig's `trainer`, which 0.4 calls `training`."""

from tpuexp.importers.draft import Draft
from tpuexp.importers.ludwig_columns import Column
from tpuexp.importers.ludwig_metrics import goal_of
from tpuexp.importers.rules import Rule, apply, within
from tpuexp.importers.settings import below

_OPTIMIZER = Rule(
    "optimizer",
    same={
        **{name: name for name in ("adam", "adamw", "sgd", "rmsprop")},
        **dict.fromkeys(("gd", "gradient_descent", "stochastic_gradient_descent"), "sgd"),
    },
    near=dict.fromkeys(("adamax", "nadam", "radam"), "adam"),
)
_RULES = within(
    ("hparams",),
    {
        **dict.fromkeys(("optimizer.type", "optimizer"), _OPTIMIZER),
        **dict.fromkeys(("learning_rate", "optimizer.lr"), Rule("learning_rate")),
        **dict.fromkeys(("optimizer.momentum", "optimizer.beta_1"), Rule("momentum")),
        "optimizer.weight_decay": Rule("weight_decay"),
        "gradient_clipping.clipglobalnorm": Rule("clip_norm"),
        "optimizer.clipglobalnorm": Rule("clip_norm"),
        "learning_rate_scheduler.decay": Rule("schedule", {None: "constant", "cosine": "cosine"}),
        "decay": Rule("schedule", {False: "constant"}),
        "learning_rate_scheduler.warmup_fraction": Rule("warmup"),
        "batch_size": Rule("batch_size"),
        "epochs": Rule("epochs"),
        "early_stop": Rule("patience"),
        "dropout_rate": Rule("dropout"),
    },
)


def carry_trainer(columns: list[Column], draft: Draft) -> dict[str, Rule]:
    """Returns the rules for its keys."""
    given = below(draft.settings, "training") | below(draft.settings, "trainer")
    if "early_stop" in given and given["early_stop"].value == -1:  # never, as by default
        draft.carry(given.pop("early_stop"))
    apply(_RULES, given, draft)
    optimizer, momentum = draft.get(("hparams", "optimizer")), ("hparams", "momentum")
    if optimizer in ("sgd", "rmsprop") and draft.get(momentum) is None:
        draft.put(momentum, 0.0)  # ours would make the steps ten times as long
    if optimizer is None and draft.get(("hparams", "weight_decay")):
        draft.put(("hparams", "optimizer"), "adam")  # to adamw, the same number means far less
    metric, feature = given.get("validation_metric"), given.get("validation_field")
    if metric and metric.value:
        with draft.carrying(metric, feature):
            draft.take(("problem", "metric"), goal_of(metric, feature, columns, draft)[0])
    return _RULES
