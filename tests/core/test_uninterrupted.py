import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernport import interrupts
from kernport.interrupts import uninterrupted


@pytest.fixture
def terminations():
    noted = []
    before = signal.signal(signal.SIGTERM, lambda number, _: noted.append(number))
    yield noted
    signal.signal(signal.SIGTERM, before)


def test_each_handler_runs_once_when_the_outermost_block_has_ended(terminations):
    seen = []

    @uninterrupted()
    def work():
        with uninterrupted():
            for number in signal.SIGTERM, signal.SIGINT, signal.SIGTERM:
                signal.raise_signal(number)
        seen.append(terminations[:])

    with pytest.raises(KeyboardInterrupt):
        work()
    assert (seen, terminations) == ([[]], [signal.SIGTERM])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_block_that_has_hung_yields_to_a_later_signal(terminations, monkeypatch):
    with uninterrupted(), uninterrupted():
        for seconds, handled in (0, 0), (1, 0), (60, 1):
            monkeypatch.setattr(interrupts, "monotonic", lambda now=seconds: now)
            signal.raise_signal(signal.SIGTERM)
            assert len(terminations) == handled
    assert len(terminations) == 1


def test_a_handler_that_is_set_inside_stays_and_may_call_the_one_before(terminations):
    with uninterrupted():
        before = signal.signal(signal.SIGTERM, lambda *both: [before(*both), before(*both)])
    signal.raise_signal(signal.SIGTERM)
    assert len(terminations) == 2


def test_another_thread_leaves_the_handlers_alone():
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(uninterrupted()(signal.getsignal), signal.SIGINT).result()
    assert found is signal.default_int_handler
