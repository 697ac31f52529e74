"""The split, from Ludwig's `preprocessing`."""

from tpuexp.importers.draft import Draft, NotCarried
from tpuexp.importers.settings import Setting, below, word_of

_KINDS = {
    "random": "random",
    "stratify": "stratified",
    "fixed": "column",
    "datetime": "time",
    "hash": "group",
}


def carry_split(draft: Draft) -> None:
    given = below(draft.settings, "preprocessing")
    kind, column = given.get("split.type"), given.get("split.column")
    if kind:
        with draft.carrying(kind, column if word_of(kind) != "random" else None):
            _carry_kind(word_of(kind), column, draft)
    elif word_of(stratify := given.get("stratify")):
        with draft.carrying(stratify):
            _carry_kind("stratify", stratify, draft)
    # In 0.4 a column named split is used unless this is set. Here it never is, unless named.
    if "force_split" in given and given["force_split"].value is True:
        draft.carry(given["force_split"])
    shares = given.get("split.probabilities") or given.get("split_probabilities")
    if shares and word_of(kind) != "fixed":
        with draft.carrying(shares):
            _carry_shares(shares, draft)


def _carry_kind(kind: str | None, column: Setting | None, draft: Draft) -> None:
    if kind not in _KINDS:
        raise NotCarried("there is no such split")
    name = str(column.value) if column and column.value is not None else None
    if kind not in ("random", "fixed") and name is None:
        raise NotCarried("it names no column")
    draft.take(("problem", "split"), _KINDS[kind])
    if kind != "random":
        draft.take(("problem", "split_column"), name or "split")


def _carry_shares(setting: Setting, draft: Draft) -> None:
    shares = setting.value if isinstance(setting.value, list) else []
    are_numbers = len(shares) == 3 and all(type(share) in (int, float) for share in shares)
    if not (are_numbers and shares[0] > 0 and min(shares) >= 0 and abs(sum(shares) - 1) < 1e-3):
        raise NotCarried("they must be three shares that add up to 1")
    _, validation, test = shares
    draft.take(("problem", "test_fraction"), test)
    if validation:
        draft.take(("problem", "validation_fraction"), validation)
    else:
        draft.take(("problem", "validation_fraction"), round((1 - test) / 10, 3))
        draft.changes[setting] = "a run needs a validation split"
