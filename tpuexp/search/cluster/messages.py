"""What the launching process and its jobs say to each other."""

import os
import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tpuexp.data.cache import VARIABLE, cache_root, is_url

RUN, SAVE, QUIT = "run", "save", "quit"


@dataclass(frozen=True)
class Order:
    """One job. submitit writes it to disk, so it holds no password."""

    work: bytes
    """A pickled function, which is loaded only in the job's own process."""
    directory: Path
    needs: Mapping[Path, str]
    """The paths that the job must see, each with what to do if it cannot."""
    environment: Mapping[str, str]
    control: Path | None = None
    """A file that says RUN, SAVE or QUIT. Schedulers differ in how they signal; files do not."""
    log: Path | None = None

    @classmethod
    def of(cls, work: Callable[[], Any], cached: Iterable[Path]) -> "Order":
        """`work`, with this process's working directory and cache."""
        here = Path.cwd()
        shared = "Start tpuexp in a folder that every machine shares, with its plugins."
        needs = {path: shared for path in (here, here / "plugins") if path.is_dir()}
        cache = f"Set {VARIABLE} to a folder that every machine shares, or to a gs:// URL."
        needs |= {path: cache for path in cached if not is_url(path)}
        return cls(pickle.dumps(work), here, needs, {VARIABLE: str(cache_root())})

    def command(self) -> str:
        try:
            return self.control.read_text() if self.control else RUN
        except FileNotFoundError:  # the sweep is over, and has tidied up
            return QUIT
        except OSError:  # a network file system, while the file is replaced
            return RUN


@dataclass(frozen=True)
class Report:
    """How a job ended."""

    state: Literal["done", "refused", "stopped", "lost"]
    lines: tuple[str, ...] = ()
    """The user's mistake, or why the job did not finish."""
    value: Any = field(default=None, repr=False)


def thread_limits(cores: float) -> dict[str, str]:
    """For a job that shares its machine, where nothing else confines it to its cores."""
    names = ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS")
    return {name: os.environ.get(name, str(max(int(cores), 1))) for name in names}
