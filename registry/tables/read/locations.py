"""Turns a path, a glob or a URL into the files of a table."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

import tpuexp
from tpuexp import UserError

from ...features.vocabulary import natural_order

_WILDCARD = re.compile(r"[*?\[]")
_HIDDEN = re.compile(r"\..*|~\$.*|__MACOSX|_SUCCESS|_(common_)?metadata|_(started|committed)_\d+")
_DOCUMENTATION = re.compile(
    r"(readme|licen[cs]e|terms|notice|copying|citation|changelog)(\.(txt|rst|html|cff))?"
    r"|.*\.(md|pdf|docx?|names|crc|ipynb|py|ya?ml)|readme.*|thumbs\.db|desktop\.ini|_temporary",
    re.IGNORECASE,
)
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval)(?![a-z])")


def find_files(location: str) -> list[Path]:
    """Return the files in the same order on every machine, with part-2 before part-10."""
    matches = _expand_glob(location) if _is_glob(location) else [location]
    files = [file for match in matches for file in _files_at(match)]
    if not files:
        raise UserError(
            f"There are no files in {location}.",
            "Give a table's file, a folder or archive of such files, or a glob.",
        )
    return list(dict.fromkeys(files))  # `**` matches a folder and also what is in it


def _is_glob(location: str) -> bool:
    if location.startswith(("http://", "https://")):
        return "*" in location.partition("?")[0]
    if not _WILDCARD.search(location):
        return False
    try:
        return not tpuexp.path_or_url(location).exists()
    except Exception:  # each remote file system has its own errors; listing reports them
        return True


def _expand_glob(pattern: str) -> list[str]:
    folder, rest = _split_glob(pattern)
    try:
        if "://" in pattern:
            found = [str(path) for path in folder.glob(rest)]
        else:  # Path.glob does not follow links, and finds no files for a last `**`
            names = glob.glob(rest, root_dir=folder, recursive=True)  # noqa: PTH207
            found = [str(folder / name) for name in names]
    except Exception as error:
        raise UserError(f"Cannot list {pattern}: {error}".splitlines()[0]) from error
    found = [name for name in found if not _is_hidden(name.removeprefix(str(folder)).split("/"))]
    if rest.endswith("*"):  # the pattern says nothing of what kind of file it wants
        found = [name for name in found if not _DOCUMENTATION.fullmatch(name.rpartition("/")[2])]
    if not found:
        raise UserError(f"No file matches {pattern}.")
    return sorted(found, key=_sort_key)


def _split_glob(pattern: str) -> tuple[Path, str]:
    """Split off the folder that the pattern starts in, whose name may hold brackets."""
    parts = pattern.split("/")
    fixed = next(
        count
        for count in range(len(parts))
        if count == len(parts) - 1 or _is_glob("/".join(parts[: count + 1]))
    )
    folder = "".join(f"{part}/" for part in parts[:fixed])
    return tpuexp.path_or_url(folder or "."), "/".join(parts[fixed:])


def _files_at(location: str) -> list[Path]:
    path = tpuexp.open_location(location)
    # fsspec takes any page of a web server for a folder.
    is_web_page = location.startswith(("http://", "https://")) and "://" in str(path)
    if is_web_page or not path.is_dir():
        return [path]
    try:
        found = {str(file).removeprefix(str(path)).lstrip("/"): file for file in path.rglob("*")}
    except OSError as error:
        raise UserError(f"Cannot read the folder {path}: {error.strerror or error}.") from error
    names = [name for name, file in found.items() if _is_data(name) and file.is_file()]
    names.sort(key=_sort_key)
    _check_single_split(location, names)
    return [found[name] for name in names]


def _is_data(name: str) -> bool:
    parts = name.split("/")
    return not _is_hidden(parts) and not any(_DOCUMENTATION.fullmatch(part) for part in parts)


def _is_hidden(parts: Iterable[str]) -> bool:
    return any(_HIDDEN.fullmatch(part) for part in parts)


def _check_single_split(location: str, names: list[str]) -> None:
    """Refuse training and test files together, since the test rows would be trained on."""
    # An archive's top folder, which may be called train_test, says nothing about a file.
    shared = set.intersection(*(set(name.split("/")[:-1]) for name in names)) if names else set()
    rest = {name: "/".join(p for p in name.split("/") if p not in shared).lower() for name in names}
    train = next((name for name in names if _TRAIN.search(rest[name])), None)
    train = train or next((name for name in names if name.endswith(".data")), None)  # as UCI has it
    held_out = [n for n in names if _HELD_OUT.search(rest[n]) and not _TRAIN.search(rest[n])]
    if held_out and train:
        raise UserError(
            f"{location} holds both {train} and {held_out[0]}, which are not one table.",
            "Give the training rows as problem.path= and the test rows as problem.test_path=.",
            "Each takes a file, a folder or a glob; unpack an archive first.",
        )


def _sort_key(name: str) -> tuple[list[str | int], str]:
    return natural_order(name.casefold())[0], name
