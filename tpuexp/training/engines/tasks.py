"""How a process joins a run: alone, as the chief of a job, or as one of its other tasks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment
from tpuexp.core import interrupts
from tpuexp.core.events import notify
from tpuexp.data.cache import digest_of
from tpuexp.data.shards import Prepared
from tpuexp.runs.identity import content_digests, identity
from tpuexp.training import runtime

if TYPE_CHECKING:
    from tpuexp.training.session import Session


@contextmanager
def sessions(experiment: Experiment) -> Iterator[Callable[[Prepared], "Session"]]:
    """Yields what opens the session. A chief connects first, so that its end is the others' too."""
    hardware = orders = None

    def open_session(prepared: Prepared) -> "Session":
        connected = hardware or runtime.connect(experiment.trainer)
        from tpuexp.training.session import Session

        if orders:
            orders.send("join")
            orders.agree(connected, _digest(experiment, prepared))
        return Session(connected, orders)

    with ExitStack() as stack:
        if experiment.trainer.role() == "chief":
            hardware = _joined(experiment)
            import tensorflow as tf

            from tpuexp.training.engines.multi_worker import leading

            if isinstance(hardware.strategy, tf.distribute.MultiWorkerMirroredStrategy):
                orders = stack.enter_context(leading())
        yield open_session


def assist(experiment: Experiment, prepare: Callable[[], Prepared]) -> None:
    """Work for the chief until it ends."""
    if experiment.trainer.role() == "server":
        runtime.load_tensorflow(experiment.trainer.environment())
        experiment.trainer.serve()
        return
    hardware = _joined(experiment)
    from tpuexp.training.engines.multi_worker import CommandChannel, follow
    from tpuexp.training.session import Session

    def join(orders: CommandChannel) -> tuple[Session, Prepared]:
        prepared = prepare()
        orders.agree(hardware, _digest(experiment, prepared))
        session = Session(hardware)
        notify("Training with the chief, which reports the results.")
        return session, prepared

    with interrupts.ending_at_once():
        follow(experiment, join)


def _joined(experiment: Experiment) -> Hardware:
    runtime.load_tensorflow(experiment.trainer.environment())
    notify("Waiting for the other tasks in TF_CONFIG.")
    with interrupts.ending_at_once():
        return runtime.connect(experiment.trainer)


def _digest(experiment: Experiment, prepared: Prepared) -> str:
    trainer = experiment.trainer
    same = identity(experiment, content_digests(experiment, prepared.digest))
    return digest_of(same, trainer.precision, trainer.accumulate)
