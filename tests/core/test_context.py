from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

import tpuexp
from tpuexp.core import events
from tpuexp.core.context import new_context, thread_pool

from commands import have_same_weights, history_of


def test_a_pools_threads_report_to_the_run_that_started_them():
    heard = []
    with new_context(), events.listening(heard.append), thread_pool(2) as pool:
        pool.submit(tpuexp.notify, "from a thread").result()
    tpuexp.notify("after the run")
    assert [event.text for event in heard] == ["from a thread"]


@pytest.mark.slow
def test_two_runs_in_two_threads_each_give_what_they_give_alone():
    both_have_an_epoch = Barrier(2, timeout=300)

    def train(out, seed, epochs, barrier=None):
        def keep_in_step(event):
            if barrier and isinstance(event, events.EpochEnded) and event.epoch <= 2:
                barrier.wait()

        with new_context(), events.listening(keep_in_step):
            return tpuexp.run(f"model=mlp seed={seed} hparams.epochs={epochs} out={out}")

    train("alone", 1, 2)
    with ThreadPoolExecutor(2) as pool:
        runs = [
            pool.submit(train, "short", 1, 2, both_have_an_epoch),
            pool.submit(train, "long", 2, 3, both_have_an_epoch),
        ]
    assert [run.result().status for run in runs] == ["complete", "complete"]
    assert [len(history_of(out)) for out in ("short", "long")] == [2, 3]
    assert have_same_weights("short", "alone")
