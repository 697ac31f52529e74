"""What a sweep tells a worker about the runs that may train together. It needs no TensorFlow."""

from dataclasses import dataclass, replace

MAX_PACK = 256


@dataclass(frozen=True)
class PackRequest:
    size: int
    """The most runs that a worker may have open at once."""
    graphs: int
    """How many different graphs those may have, each of which needs a stack of its own."""
    runs: int
    """About how many runs of the whole sweep share a graph, and so the cost of compiling it."""
    seeds: int = 1
    ends_early: bool = False
    """Whether some runs will end long before the others, and leave their places free."""
    is_forced: bool = False
    """Whether the user has named the size, so that it holds even if nothing is gained."""

    def limited(self, size: int) -> "PackRequest | None":
        return replace(self, size=min(self.size, size)) if size > 1 else None
