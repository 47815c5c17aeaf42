from types import SimpleNamespace

import pytest

from rankwise.jobs import hang_timer


@pytest.fixture
def seconds_until_hang(monkeypatch):
    """Play a task's life second by second, as (is it busy, does it report), under --stall-after 60."""
    clock = SimpleNamespace(now=0, cpu=0)
    process = SimpleNamespace(cpu_times=lambda: SimpleNamespace(user=clock.cpu, system=0))
    monkeypatch.setattr(hang_timer, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(hang_timer.psutil, "Process", lambda pid: process)

    def play(life, tick=1):
        timer = hang_timer.HangTimer(pid=1, stall_after=60)
        last_report = None
        for is_busy, reports in life:
            clock.now += tick
            clock.cpu += tick if is_busy else 0.002
            if reports:
                last_report = clock.now
            elif reports is None:
                last_report = None
            if timer.check(last_report):
                return clock.now
        return None

    return play


BUSY = [(True, False)]
IDLE = [(False, False)]
REPORT = [(True, True)]


def test_an_idle_task_hangs_after_the_limit(seconds_until_hang):
    assert seconds_until_hang(REPORT * 10 + IDLE * 500) == 70


def test_a_task_that_never_gets_going_hangs(seconds_until_hang):
    assert seconds_until_hang(IDLE * 500) == 60


def test_a_task_that_spins_on_a_hung_gpu_hangs(seconds_until_hang):
    assert seconds_until_hang(REPORT * 10 + BUSY * 500) == 70


def test_loading_may_take_any_time_while_it_computes(seconds_until_hang):
    assert seconds_until_hang(BUSY * 5000 + REPORT) is None


def test_slow_steps_earn_more_patience(seconds_until_hang):
    slow_step = BUSY * 49 + REPORT
    assert seconds_until_hang(slow_step + BUSY * 400 + REPORT) is None


def test_the_time_in_which_a_job_was_suspended_does_not_count(seconds_until_hang):
    assert seconds_until_hang(IDLE, tick=3600) is None


def test_a_task_that_has_paused_its_reports_may_compute_for_any_time(seconds_until_hang):
    assert seconds_until_hang(REPORT * 10 + [(True, None)] * 5000) is None
