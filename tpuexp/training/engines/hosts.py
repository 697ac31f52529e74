"""The machines of a JAX job. Each runs the same loop, so all must decide alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuexp.catalog.trainer import Hardware


@dataclass(frozen=True)
class Hosts:
    """Every host must call the same methods in the same order. On one machine they cost nothing."""

    index: int = 0
    count: int = 1
    is_first: bool = True
    """Whether this is the host that writes, which need not have the first share."""

    @classmethod
    def of(cls, hardware: Hardware) -> "Hosts":
        count = len({device.process_index for device in hardware.jax_devices})
        if count <= 1:
            return cls()
        import jax

        return cls(jax.process_index(), count, hardware.is_first_host)

    @property
    def share(self) -> tuple[int, int]:
        return self.index, self.count

    def decided(self, *own: int) -> list[int]:
        """The first host's values, for whatever a clock or a signal has a part in."""
        return next(
            values for is_first, *values in self._gathered([self.is_first, *own]) if is_first
        )

    def any(self, is_true_here: bool) -> bool:
        return any(row[0] for row in self._gathered([is_true_here]))

    def wait_for_all(self) -> None:
        self._gathered([0])

    def bytes_of_first(self, own: bytes) -> bytes:
        if self.count == 1:
            return own
        from jax.experimental.multihost_utils import broadcast_one_to_all

        gigabytes, rest = self.decided(*divmod(len(own), 2**30))
        if not (length := gigabytes * 2**30 + rest):
            return b""
        words = np.zeros(-(-length // 4), np.uint32)
        if self.is_first:
            words.view(np.uint8)[:length] = np.frombuffer(own, np.uint8)
        return np.asarray(broadcast_one_to_all(words, self.is_first)).tobytes()[:length]

    def _gathered(self, own: Sequence[int]) -> list[list[int]]:
        if self.count == 1:
            return [list(own)]
        from jax.experimental.multihost_utils import process_allgather

        rows: list[Any] = process_allgather(np.array(own, np.int32)).tolist()
        return rows
