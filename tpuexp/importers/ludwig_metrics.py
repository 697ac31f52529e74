"""Our name for one of Ludwig's metrics."""

from tpuexp.importers.draft import Draft, NotCarried
from tpuexp.importers.ludwig_columns import Column
from tpuexp.importers.settings import Setting, word_of

_NAMES = {
    "roc_auc": "auc",
    "root_mean_squared_error": "rmse",
    "mean_squared_error": "rmse",  # which ranks alike
    "mean_absolute_error": "mae",
}


def goal_of(
    metric: Setting | None, feature: Setting | None, columns: list[Column], draft: Draft
) -> tuple[str, str]:
    """The name and its direction, for a metric of an output feature or of `combined`."""
    outputs = {column.feature: column for column in columns if column.is_output}
    theirs = word_of(metric) or "loss"
    wanted = str(feature.value) if feature and feature.value is not None else "combined"
    if wanted != "combined" and wanted not in outputs:
        raise NotCarried(f"there is no output {wanted}")
    if theirs == "loss":
        if wanted != "combined" and len(outputs) > 1:
            raise NotCarried("there is only the loss of all outputs together")
        return "loss", "minimize"
    name = _NAMES.get(theirs, theirs)
    for column in [outputs[wanted]] if wanted in outputs else outputs.values():
        if direction := draft.schema(column.section).metrics.get(name):
            return name if len(outputs) == 1 else f"{column.name}/{name}", direction
    raise NotCarried(f"that output has no metric {theirs}")
