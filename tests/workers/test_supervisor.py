"""The supervisor against a model of it, with real processes and signals around a quick stand-in for the pipeline."""

import os
import random
import signal
import threading
import time

import pytest

from sdgraph import SdgraphError
from sdgraph.api.options import ModelOptions
from sdgraph.api.request import Item, Request, Settings
from sdgraph.workers.supervision import Supervision
from sdgraph.workers.supervisor import CancelledError, SupervisedWorker
from tests.doubles import quick_worker


@pytest.fixture
def supervised(monkeypatch, tmp_path):
    quick_worker.install(monkeypatch)
    workers = []

    def start(device="cpu", **settings):
        workers.append(SupervisedWorker(ModelOptions(device=device), Supervision(**settings), tmp_path))
        workers[-1].start()
        return workers[-1]

    yield start
    for worker in workers:
        worker.close()


def draw(worker, seed, steps=3, progress=None, prompt=""):
    (picture,) = worker.render(Request((Item(prompt, seed),), Settings(steps)), progress)
    return picture.getpixel((0, 0))


def once_at(step, action):
    waiting = [action]
    return lambda done, total: done == step and waiting and waiting.pop()()


def fail(error):
    raise error


@pytest.mark.parametrize("seed", range(3))
def test_whatever_happens_a_picture_is_that_of_its_own_request(supervised, seed):
    rng, worker = random.Random(seed), supervised()
    # What each disturbance may end in, beside the right picture.
    model = {
        "nothing": (lambda: None, ()),
        "cancel": (worker.cancel, (CancelledError,)),
        "cancel from a thread": (lambda: threading.Timer(rng.random() / 100, worker.cancel).start(), (CancelledError,)),
        "error": (lambda: fail(ValueError("in the callback")), (ValueError,)),
        "interrupt": (lambda: fail(KeyboardInterrupt()), (KeyboardInterrupt,)),
        "kill": (lambda: os.kill(worker.pid, signal.SIGKILL), ()),
    }
    outcomes = set()
    for number, name in enumerate(rng.sample([*model] * 3 + ["nothing", "cancel", "error"] * 8, 42), 1):
        (action, errors), steps = model[name], rng.randint(1, 12)
        try:
            assert draw(worker, number, steps, once_at(rng.randrange(steps), action)) == number
            assert name not in ("error", "interrupt")
        except errors as error:
            outcomes.add(type(error))
        assert worker.activity == ""
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.join()
    assert draw(worker, 99) == 99 and worker.report()["restarts"]
    assert outcomes == {CancelledError, ValueError, KeyboardInterrupt}


@pytest.mark.parametrize(
    "device, number, kind, said, unsaid",
    [
        ("cpu", signal.SIGKILL, "killed_from_outside", "Another program", "do not fit"),
        ("cpu", signal.SIGSTOP, "worker_frozen", "suspended", "tt-smi"),
        ("cuda", signal.SIGSTOP, "device_hang", "likely", "tt-smi"),
        ("tt", signal.SIGSTOP, "device_hang", "tt-smi", "Intel"),
    ],
)
def test_a_cause_rests_on_what_is_known(supervised, caplog, device, number, kind, said, unsaid):
    worker = supervised(device, step_timeout=2)
    assert draw(worker, 7, 200, once_at(0, lambda: os.kill(worker.pid, number))) == 7
    assert [restart["kind"] for restart in worker.report()["restarts"]] == [kind]
    assert said in caplog.text and unsaid not in caplog.text


def test_restarts_are_bounded(supervised):
    with pytest.raises(SdgraphError, match="giving up after 5 restarts") as failure:
        draw(supervised(capture_timeout=0.05), 1, prompt="hang in every capture")
    assert "--capture_timeout" in str(failure.value)


def test_a_stage_that_was_moved_down_gets_another_try_ever_more_seldom(supervised, monkeypatch):
    worker, now, waited, crashes = supervised(retry_after=1000), time.monotonic, [0], []
    monkeypatch.setattr(time, "monotonic", lambda: now() + waited[0])
    for seconds in (0, 900, 1100, 2200, 3200):
        waited[0] = seconds
        assert draw(worker, 1, prompt="crash in the capture") == 1
        crashes.append(len(worker.report()["restarts"]))
    assert crashes == [1, 1, 2, 2, 3]
