"""The Cloud TPU types, with their chips and memory, and the names that they go by."""

import re
from dataclasses import dataclass

from tpuexp.core.errors import ConfigError, nearest


@dataclass(frozen=True)
class Generation:
    name: str
    cores: int  # per chip; the number in a type's name counts cores
    replicas: int  # per chip
    chip_gib: int
    usable_gib: float  # per replica, as the TPU compiler reports it
    sizes: tuple[int, ...]
    host_chips: int = 4  # the most that one machine has
    has_tensorflow: bool = True


def _3d_sizes(largest: int) -> tuple[int, ...]:
    return (8, 16, 32, 64, *range(128, largest + 1, 128))


_2D_SIZES = (1, 4, 8, 16, 32, 64, 128, 256)
GENERATIONS = (
    Generation("v2", 2, 2, 16, 7.48, (8, 32, 128, 256, 512)),
    Generation("v3", 2, 2, 32, 15.48, (8, 32, 64, 128, 256, 512, 1024, 2048)),
    Generation("v4", 2, 1, 32, 30.75, _3d_sizes(8192)),
    Generation("v5e", 1, 1, 16, 15.75, _2D_SIZES, host_chips=8),
    Generation("v5p", 2, 1, 96, 95.74, _3d_sizes(12288)),
    Generation("v6e", 1, 1, 32, 31.25, _2D_SIZES, host_chips=8),
    Generation("tpu7x", 2, 2, 192, 94.75, _3d_sizes(18432), has_tensorflow=False),
)
_ALIASES = {"v5litepod": "v5e", "v5lite": "v5e", "trillium": "v6e"}
_ALIASES |= dict.fromkeys(("7x", "v7x", "v7", "ironwood"), "tpu7x")


@dataclass(frozen=True)
class TpuType:
    generation: Generation
    size: int

    @classmethod
    def named(cls, name: str) -> "TpuType":
        known = {f"{g.name}-{size}": cls(g, size) for g in GENERATIONS for size in g.sizes}
        family, _, size = re.sub(r"^tpu[ _-]?", "", name.strip().lower()).partition("-")
        family = _ALIASES.get(family, family)
        if f"{family}-{size}" in known:
            return known[f"{family}-{size}"]
        match = nearest(f"{family}-{size}", known)
        if same_family := [tpu for tpu in known.values() if tpu.generation.name == family]:
            wanted = int(size) if size.isdecimal() else 8
            match = min(same_family, key=lambda tpu: abs(tpu.size - wanted)).name
        raise ConfigError(
            f"Unknown TPU type '{name}'." + (f" Did you mean {match}?" if match else ""),
            f"Those of one machine: {', '.join(n for n, t in known.items() if not t.is_pod)}.",
        )

    @property
    def name(self) -> str:
        return f"{self.generation.name}-{self.size}"

    @property
    def chips(self) -> int:
        return self.size // self.generation.cores

    @property
    def replicas(self) -> int:
        return self.chips * self.generation.replicas

    @property
    def is_pod(self) -> bool:
        return self.chips > self.generation.host_chips

    def describe(self) -> str:
        chips = f"{self.chips} × {self.generation.chip_gib} GiB"
        replicas = "1 replica" if self.replicas == 1 else f"{self.replicas} replicas"
        return f"{self.name}, {chips}, {replicas}"
