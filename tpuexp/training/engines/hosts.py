"""Communication between the machines of a JAX job, each of which runs the same loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tpuexp.catalog.trainer import Hardware


@dataclass(frozen=True)
class Hosts:
    """Every host must call the same methods in the same order. On one machine they cost nothing."""

    index: int = 0
    count: int = 1
    is_primary: bool = True
    """Whether this is the host that writes the results, which need not have the index 0."""

    @classmethod
    def of(cls, hardware: Hardware) -> "Hosts":
        count = len({device.process_index for device in hardware.jax_devices})
        if count <= 1:
            return cls()
        import jax

        return cls(jax.process_index(), count, hardware.is_first_host)

    @property
    def share(self) -> tuple[int, int]:
        """Which of how many equal parts of a batch this host reads."""
        return self.index, self.count

    def broadcast(self, *values: int) -> list[int]:
        """Return the primary host's values on every host."""
        rows = self._all_gather([self.is_primary, *values])
        return next(row for is_primary, *row in rows if is_primary)

    def any(self, is_true_here: bool) -> bool:
        return any(row[0] for row in self._all_gather([is_true_here]))

    def barrier(self) -> None:
        self._all_gather([0])

    def broadcast_bytes(self, content: bytes) -> bytes:
        from jax.experimental.multihost_utils import broadcast_one_to_all

        # The length goes in two parts, because each value is sent as an int32.
        gigabytes, rest = self.broadcast(*divmod(len(content), 2**30))
        length = gigabytes * 2**30 + rest
        if not length:
            return b""
        words = np.zeros((length + 3) // 4, np.uint32)
        if self.is_primary:
            words.view(np.uint8)[:length] = np.frombuffer(content, np.uint8)
        return np.asarray(broadcast_one_to_all(words, self.is_primary)).tobytes()[:length]

    def _all_gather(self, values: Sequence[int]) -> list[list[int]]:
        if self.count == 1:
            return [list(values)]
        from jax.experimental.multihost_utils import process_allgather

        return list(process_allgather(np.array(values, np.int32)).tolist())
