"""Keeps `${...}` in the user's data from being resolved, and limits what resolving may cost."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from omegaconf import Container
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

from tpuexp.core.errors import ConfigError

MAX_DEPTH = 24
MAX_INTERPOLATIONS = 100  # in one value
MAX_CHARACTERS = 100_000  # that resolving one config may read and produce


def escape_interpolation(value: object) -> Any:
    """Escape `${` in a final value, so that it stays text when it is read again."""
    # The backslashes before it are doubled, or the last of them would undo the escape.
    return _with_texts(value, lambda text: re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text))


def unescape_interpolation(value: object) -> Any:
    """Undo `escape_interpolation`, for a value that is used without going through OmegaConf."""
    return _with_texts(value, lambda text: re.sub(r"(?<!\\)(\\*)\1\\\$\{", r"\1${", text))


def _with_texts(value: object, change: Callable[[str], str]) -> object:
    if isinstance(value, Mapping):
        return {key: _with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def check_nesting(text: str, place: str) -> None:
    """Refuse a value that would overflow the stack of a parser, or keep it busy for long."""
    # Only a sweep's functions nest by parentheses. In other text, such as SQL, they are not parsed.
    brackets = r"[][{}()]" if re.match(r"\s*\w+\(", text) else r"[][{}]"
    steps = (1 if bracket in "[{(" else -1 for bracket in re.findall(brackets, text))
    if max(accumulate(steps), default=0) > MAX_DEPTH:
        raise ConfigError(f"{place} has a value that is nested over {MAX_DEPTH} levels deep.")
    if text.count("${") > MAX_INTERPOLATIONS:
        raise ConfigError(f"{place} has a value with over {MAX_INTERPOLATIONS} of ${{...}}.")


@dataclass
class _Budget:
    characters: int = MAX_CHARACTERS

    def spend(self, text: str) -> None:
        self.characters -= len(text)
        if self.characters < 0:
            raise InterpolationResolutionError("The interpolations expand too far.")


_budget = ContextVar[_Budget | None]("tpuexp_interpolation_budget", default=None)
_resolve_parse_tree = Container.resolve_parse_tree


@contextmanager
def limited_expansion() -> Iterator[None]:
    """Refuse values that refer to each other so often that a small config stands for a huge one."""
    token = _budget.set(budget := _Budget())
    try:
        yield
    except OmegaConfBaseException as error:
        if budget.characters >= 0:
            raise
        key = (error.full_key or "").partition("[")[0]
        raise ConfigError(
            f"The ${{...}} in {key or 'the config'} expand to over {MAX_CHARACTERS:,} characters.",
            "Check for values that refer to each other many times over.",
            key=key,
        ) from error
    finally:
        _budget.reset(token)


def _resolve_within_budget(self: Container, parse_tree: Any, *args: Any, **kwargs: Any) -> Any:
    if (budget := _budget.get()) is None:
        return _resolve_parse_tree(self, parse_tree, *args, **kwargs)
    budget.spend(parse_tree.getText())
    resolved = _resolve_parse_tree(self, parse_tree, *args, **kwargs)
    budget.spend(str(resolved))
    return resolved


# OmegaConf has no limit and no hook. The cost cannot be told beforehand either, since a key may be
# computed, as in ${${name}}. Outside `limited_expansion`, this changes nothing.
Container.resolve_parse_tree = _resolve_within_budget  # type: ignore[method-assign]
