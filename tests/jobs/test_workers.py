"""Processes that share a GPU, with tasks that stand for its work."""

import itertools
import os
import signal
import time
from functools import partial

import pytest

from fractalnb.jobs import workers


def hold(lock, seconds):
    with lock():
        started = time.monotonic()
        time.sleep(seconds)
        return started, time.monotonic()


def test_a_timed_section_overlaps_no_other():
    tasks = [partial(hold, lock, 0.05) for lock in [workers.alone, workers.sharing] * 6]
    with workers.Workers(2, 60) as pool:
        list(pool.run([os.getpid] * 2))
        spans = dict(pool.run(tasks))
    for start, stop in (spans[task] for task in tasks[::2]):
        assert sum(start < other_stop and other_start < stop for other_start, other_stop in spans.values()) == 1


def longest_gap(seconds):
    ticks = [time.monotonic()]
    while ticks[-1] < ticks[0] + seconds:
        time.sleep(0.005)
        ticks.append(time.monotonic())
    return max(later - earlier for earlier, later in itertools.pairwise(ticks))


def hold_later(seconds):
    time.sleep(0.2)
    return hold(workers.alone, seconds)


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="this system cannot pause a process")
def test_a_timed_section_pauses_the_work_on_other_cores():
    ticking = partial(longest_gap, 1.5)
    with workers.Workers(2, 60) as pool:
        list(pool.run([partial(longest_gap, 0.1)] * 2))
        assert dict(pool.run([ticking, partial(hold_later, 0.5)]))[ticking] > 0.4


def test_a_task_that_hangs_or_dies_with_the_lock_costs_no_other():
    with workers.Workers(2, 60) as pool:
        list(pool.run([os.getpid] * 2))
        pool.timeout = 1
        hung, waiting = partial(hold, workers.alone, 600), partial(hold, workers.alone, 0.3)
        outcomes = dict(pool.run([hung, partial(time.sleep, 0.1), waiting]))
        assert outcomes[hung] == workers.Failure("there was no answer in 1 s") and isinstance(outcomes[waiting], tuple)
        assert "died" in pool.call(partial(os._exit, 1)).message
        pool.timeout = 60
        first = pool.call(os.getpid)
        assert "ValueError" in pool.call(partial(int, "x")).message and pool.call(os.getpid) != first


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def spin():
    while True:
        pass


@pytest.mark.sampled(0)
def test_a_process_that_dies_or_spins_is_reported_and_replaced(tmp_path):
    with workers.Workers(1, 0, cpu_seconds=0.3, setup=partial(os.chdir, tmp_path)) as pool:
        died, spun, folder = map(pool.call, (crash, spin, os.getcwd))
    assert (died.message, spun.message) == ("the process died of SIGKILL", "the process took over 0.3 s of CPU time")
    assert tmp_path.samefile(folder)


def test_a_call_between_two_results_goes_to_the_idle_process():
    slow = partial(hold, workers.sharing, 0.5)
    with workers.Workers(2, 60) as pool:
        list(pool.run([os.getpid] * 2))
        found = {task: (result, pool.call(os.getpid)) for task, result in pool.run([slow, os.getpid])}
    assert len(set(found[os.getpid])) == 1 and isinstance(found[slow][0], tuple)


def test_a_task_may_wait_until_few_others_are_running():
    busy, quiet = partial(hold, workers.sharing, 0.3), partial(hold, workers.sharing, 0)
    with workers.Workers(2, 60) as pool:
        list(pool.run([os.getpid] * 2))
        spans = dict(pool.run([busy, quiet], lambda task: 1 if task is quiet else 2))
    assert spans[quiet][0] >= spans[busy][1]
