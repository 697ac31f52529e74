"""Trains one job in a worker, whether alone or as a member of a pack."""

from collections.abc import Callable, Mapping
from functools import partial

from tpuexp.config.experiment import Experiment
from tpuexp.core.errors import UserError
from tpuexp.data.shards import Prepared, load_prepared
from tpuexp.runs.result import Rank, rank_of
from tpuexp.runs.run_folder import RunFolder
from tpuexp.search.workers.jobs import EpochScored, Outcome, TrainingJob
from tpuexp.training.callbacks.stopping import TrialPruning
from tpuexp.training.run import RunRequest, train
from tpuexp.training.session import Session


def data_of(job: TrainingJob) -> Prepared:
    if (prepared := load_prepared(job.data_key)) is None:
        raise UserError(
            "The prepared data has gone from the cache, or is damaged.",
            "Run the same command again: it is rebuilt, and the sweep resumes.",
        )
    return prepared.with_settings(job.feature_settings)


def train_job(
    session: Session,
    job: TrainingJob,
    send: Callable[[object], None],
    is_pruned: Callable[[], bool],
    ranks: dict[int, Rank],
) -> Outcome:
    """`is_pruned` waits for the parent's answer to a score.

    `ranks` has the trials that have ended since the job was sent, and this one is added to them.
    """
    experiment, prepared = Experiment.from_config(job.config), data_of(job)

    def should_prune(epoch: int, value: float) -> bool:
        if job.reports_epochs:
            send(EpochScored(epoch, value))
        return job.can_be_pruned and is_pruned()

    def is_among_best(count: int | None, validation: Mapping[str, float]) -> bool:
        own = rank_of(*job.goal, validation)
        return (
            count is None or sum(rank < own for rank in {**job.leaders, **ranks}.values()) < count
        )

    last_stage = experiment.sized(prepared.examples).stages[-1]
    pruning = TrialPruning(should_prune, last_stage, session.hosts)
    is_kept = partial(is_among_best, job.models_kept)
    request = RunRequest(
        experiment,
        prepared,
        job.goal[0],
        RunFolder(job.folder),
        callbacks=[] if prepared.folds else [pruning],
        should_prune_folds=should_prune,
        keeps_scores=job.keeps_scores,
        is_worth_saving=lambda scores: job.saves_model and is_kept(scores),
        measures_latency=job.measures_latency,
        is_worth_explaining=lambda scores: (
            job.explains and is_among_best(job.models_kept and 1, scores)
        ),
        shared_stages=job.shared_stages,
        params=job.params,
        earlier_notices=job.earlier_notices,
    )
    state, result = train(session, request)
    if state == "complete" and job.models_kept and not job.has_constraints:
        ranks[job.trial] = rank_of(*job.goal, result.metrics["validation"])
    return Outcome(state, result)
