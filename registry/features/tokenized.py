"""What the types share that are made of tokens: set, sequence and text."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Self

from annotated_types import Ge

from .steps import covering, cut_note, share_cut
from .tokens import FIRST, merged_tokens, summarize_tokens, token_numbers, tokens_in
from .vocabulary import commonest

_LONGEST_DEFAULT = 512


@dataclass(kw_only=True)
class Tokenized(ABC):
    min_count: Annotated[int, Ge(1)] = 1
    max_tokens: Annotated[int, Ge(1)] = 20_000
    vocabulary: list[str] = field(default_factory=list)

    @abstractmethod
    def store_all(self, values: Any) -> Any: ...

    @abstractmethod
    def written(self, tokens: list[str]) -> str: ...

    def store(self, value: Any) -> bytes:
        return str(self.store_all([value])[0].as_py()).encode()

    def shown(self, stored: Any) -> str:
        return self.written(tokens_in(stored))

    def raw_of(self, stored: Any) -> str:
        return self.shown(stored)

    def summarize(self, stored: Any) -> list[Any]:
        return summarize_tokens(stored)

    def merge(self, summary: list[Any], other: list[Any]) -> list[Any]:
        return merged_tokens(summary, other)

    def fit(self, summary: list[Any]) -> Self:
        return replace(self, vocabulary=commonest(summary[0], self.min_count, self.max_tokens))


@dataclass(kw_only=True)
class InOrder(Tokenized):
    """Parsed to token numbers: the tokens, END if there is room for it, and then PADDING."""

    covered_share: ClassVar[float] = 0.999

    length: Annotated[int, Ge(1)] | None = None
    """The most tokens that are kept."""
    cut: float = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        return ((self.length or 0) + 1,)

    @property
    def places(self) -> int:
        return FIRST + len(self.vocabulary)

    def describe(self) -> str:
        return f"up to {self.length} of {len(self.vocabulary):,} tokens{cut_note(self.cut)}"

    def fit(self, summary: list[Any]) -> Self:
        length = self.length or min(covering(summary[1], self.covered_share), _LONGEST_DEFAULT)
        return replace(super().fit(summary), length=length, cut=share_cut(summary[1], length))

    @property
    def numbering(self) -> str:
        return (
            "A token's number is its position in `vocabulary`, counted from 3, or 1 if it is not "
            "there. After the last comes 2, and then 0."
        )

    def parse(self, stored: Any) -> Any:
        return token_numbers(stored, self.vocabulary).to_tensor(shape=[None, *self.shape])
