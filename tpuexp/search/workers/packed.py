"""Trains a worker's jobs as a pack, and asks the parent for more while the pack has room."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from tpuexp.config.experiment import Experiment, with_capped_batches
from tpuexp.core import interrupts
from tpuexp.core.context import current_context, member_context, new_context
from tpuexp.core.events import Event, Notice, Progress, Task, listening
from tpuexp.core.processes import result_of
from tpuexp.core.timing import Timer
from tpuexp.runs.result import Rank
from tpuexp.search.workers.jobs import FromMember, HasRoom, TrainingJob
from tpuexp.search.workers.trial import data_of, train_job
from tpuexp.training.packs.pack import Pack
from tpuexp.training.packs.stack import Stack
from tpuexp.training.packs.stacks import Stacks
from tpuexp.training.session import Session


@dataclass
class PackTrainer:
    session: Session
    send: Callable[[object], None]
    next_job: Callable[[], TrainingJob | None]
    is_pruned: Callable[[], bool]
    _ranks: dict[int, Rank] = field(default_factory=dict)
    _progress: dict[Path, Progress] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._stacks = Stacks(self.session.hardware)

    def open(self, job: TrainingJob) -> tuple[TrainingJob, Stack | None]:
        """Return the job with the notices for its log, and its stack unless it trains alone."""
        if job.pack is None:
            return job, None
        events: list[Event] = []
        stack, self._stacks.request = None, job.pack
        # The run will meet the same error, and knows how to record it.
        with suppress(Exception), listening(events.append):
            stack = self._stack_of(job)
        notices = [event.text for event in events if isinstance(event, Notice)]
        return replace(job, earlier_notices=[*job.earlier_notices, *notices]), stack

    def train(self, first: TrainingJob, stack: Stack) -> None:
        """Train the job, and all that join it, to their ends."""
        assert first.pack
        pack = self.session.pack = Pack(self._stacks)
        width = stack.stacking.width
        size = min(first.pack.size, width * first.pack.graphs) if width > 1 else 1
        self._ranks.clear()
        label = "Training" if size == 1 else "A pack"
        try:
            with interrupts.held(), Task(label, None, "steps") as task:
                pack.start(partial(self._member, first, current_context().timer))
                self._fill(pack, size)
                while members := len(pack):
                    pack.train_epoch()
                    self._show_progress(task)
                    if stack.refills and len(pack) < members:
                        self._fill(pack, size)
        finally:
            self.session.pack = None
        interrupts.raise_if_held()

    def _stack_of(self, job: TrainingJob) -> Stack | None:
        session, prepared = self.session, data_of(job)
        data = prepared.folds[0] if prepared.folds else prepared
        experiment = Experiment.from_config(job.config)
        with new_context() as context:
            context.listeners.clear()  # the run says how it is sized
            experiment = with_capped_batches(experiment, data.examples, session.hardware.replicas)
        session.build(experiment, data)
        model = session.built_model(experiment, data)
        if not self._stacks.has_tried(model, experiment, data):
            session.start_stage(experiment, data)
        return self._stacks.get(model, experiment, data)

    def _fill(self, pack: Pack, size: int) -> None:
        # Without a member the worker counts as idle, and is sent a job that it has not asked for.
        if 0 < len(pack) < size and not current_context().stop_signal:
            self.send(HasRoom(size - len(pack)))
            while job := self.next_job():
                pack.start(partial(self._member, job, Timer()))

    def _member(self, job: TrainingJob, timer: Timer) -> None:
        def send(message: object) -> None:
            self.send(FromMember(job.folder, message))

        def listen(event: Event) -> None:
            if isinstance(event, Notice):
                send(event)
            elif isinstance(event, Progress) and event.label == "Training":
                self._progress[job.folder] = event

        train = partial(train_job, self.session, job, send, self.is_pruned, self._ranks)
        try:
            # After a signal the run has saved itself, and the other members have yet to.
            with member_context(timer), listening(listen), suppress(interrupts.Interrupted):
                send(result_of(train))
        finally:
            self._progress.pop(job.folder, None)

    def _show_progress(self, task: Task) -> None:
        if members := list(self._progress.values()):
            task.total = sum(member.total or 0 for member in members)
            task.detail = f"{len(members)} runs" if members[1:] else members[0].detail
            task.advance(sum(member.done for member in members) - task.done)
