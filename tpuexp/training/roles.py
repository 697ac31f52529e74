"""How a process takes part in a run: alone, or as a chief, worker or server in TF_CONFIG."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment, with_capped_batches
from tpuexp.core import interrupts
from tpuexp.core.errors import UserError, first_line
from tpuexp.core.events import notify
from tpuexp.data.cache import digest_of
from tpuexp.data.shards import Prepared
from tpuexp.runs.identity import content_digests, identity
from tpuexp.training import runtime

if TYPE_CHECKING:
    from tpuexp.training.session import Session


@contextmanager
def session_opener(experiment: Experiment) -> Iterator[Callable[[Prepared], "Session"]]:
    """Yield a function that opens the session, once the data is prepared.

    A chief connects at once, so that the other tasks end with it however early it ends.
    """
    hardware = channel = None

    def open_session(prepared: Prepared) -> "Session":
        connected = hardware or runtime.connect(experiment.trainer)
        from tpuexp.training.session import Session

        if channel:
            channel.send("join")
            _check_same_job(connected, experiment, prepared)
        return Session(connected, channel)

    if experiment.trainer.role() == "chief":
        hardware = _connect_to_job(experiment)
        import tensorflow as tf

        from tpuexp.training.engines.multi_worker import CommandChannel

        if isinstance(hardware.strategy, tf.distribute.MultiWorkerMirroredStrategy):
            channel = CommandChannel()
    try:
        yield open_session
    finally:
        if channel:
            with suppress(tf.errors.OpError):  # the job has fallen apart already
                channel.send("stop")


def work_for_chief(experiment: Experiment, prepare: Callable[[], Prepared]) -> None:
    """Serve as a worker or a parameter server until the chief ends."""
    if experiment.trainer.role() == "server":
        runtime.load_tensorflow(experiment.trainer.environment())
        experiment.trainer.serve()
        return
    hardware = _connect_to_job(experiment)
    import tensorflow as tf

    try:
        with interrupts.ending_at_once():
            _follow_commands(experiment, hardware, prepare)
    except tf.errors.OpError as error:
        raise UserError(
            f"This job has lost one of its tasks: {first_line(error)}",
            "Start all its tasks again, and it resumes.",
        ) from error


def _follow_commands(
    given: Experiment, hardware: Hardware, prepare: Callable[[], Prepared]
) -> None:
    """Repeat each call that the chief's `Session` and `ChiefEngine` announce."""
    from tpuexp.training.engines.multi_worker import CommandChannel
    from tpuexp.training.session import Session

    channel = CommandChannel()
    while True:
        match channel.receive():
            case "join", []:
                whole = prepare()
                _check_same_job(hardware, given, whole)
                session = Session(hardware)
                notify("Training with the chief, which reports the results.")
            case "build", [first_stage, fold]:
                prepared = whole if fold is None else whole.folds[fold]
                experiment = with_capped_batches(given, prepared.examples, hardware.replicas)
                session.build(experiment, prepared, first_stage)
            case "start_stage", [number, weights]:
                model = session.start_stage(
                    experiment, prepared, experiment.stages[number], weights
                )
                engine, batches = model.engine, model.loaders.training()
            case "restore", arguments:
                engine.restore(*arguments)
            case "set_weights", [weights]:
                engine.set_weights(weights)
            case "stream", [seed, first_step]:
                stream = engine.stream(batches, seed, first_step)
            case "train", [rows]:
                engine.train(stream, rows)
            case "stop", []:
                return


def _connect_to_job(experiment: Experiment) -> Hardware:
    runtime.load_tensorflow(experiment.trainer.environment())
    notify("Waiting for the other tasks in TF_CONFIG.")
    with interrupts.ending_at_once():
        return runtime.connect(experiment.trainer)


def _check_same_job(hardware: Hardware, experiment: Experiment, prepared: Prepared) -> None:
    from tpuexp.training.engines.multi_worker import check_all_agree

    trainer = experiment.trainer
    keys = identity(experiment, content_digests(experiment, prepared.digest))
    check_all_agree(hardware, digest_of(keys, trainer.precision, trainer.accumulate))
