"""State that is large, deep or outside the module is watched. What can't be watched isn't replayed."""

import array
import contextvars
import cProfile
import ctypes
import datetime
import functools
import logging
import os
import queue
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

import sdgraph
from sdgraph.runtime.guards import snapshot

X = torch.ones(2)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def item(container, key):
    return lambda: container[key], lambda: container.__setitem__(key, 5)


def attribute(holder, name):
    return lambda: getattr(holder, name), lambda: setattr(holder, name, 5)


def chain_of(length):
    first = last = types.SimpleNamespace(value=2)
    for _ in range(length):
        first = types.SimpleNamespace(inner=first)

    def read():
        link = first
        while hasattr(link, "inner"):
            link = link.inner
        return link.value

    return read, lambda: setattr(last, "value", 5)


def in_large_list_of_objects():
    items = [types.SimpleNamespace(value=2) for _ in range(10_001)]
    return lambda: items[5000].value, lambda: setattr(items[5000], "value", 5)


def in_lru_cache():
    table = functools.lru_cache(lambda: torch.full((2,), 2.0))
    table()
    return lambda: table().exp(), lambda: table().data.fill_(5)


def on_a_tensor():
    tensor = torch.ones(1)
    return lambda: getattr(tensor, "factor", 2), lambda: setattr(tensor, "factor", 5)


def in_an_event():
    event = threading.Event()
    return lambda: 2 + event.is_set(), event.set


WATCHED = {
    "large list": lambda: item([2] * 20_000, 12_345),
    "large dict": lambda: item(dict.fromkeys(range(20_000), 2), 12_345),
    "large list of objects": in_large_list_of_objects,
    "large array": lambda: item(np.full(1 << 20, 2.0), 500_000),
    "strided array": lambda: item(np.full(100, 2.0)[::2], 7),
    "array.array": lambda: item(array.array("d", [2] * 9), 4),
    "ctypes": lambda: attribute(ctypes.c_double(2), "value"),
    "12 objects deep": lambda: chain_of(12),
    "2000 objects deep": lambda: chain_of(2000),
    "lru_cache": in_lru_cache,
    "tensor attribute": on_a_tensor,
    "event": in_an_event,
}


def assert_followed(function, change):
    runner = sdgraph.GraphRunner("cpu", strict=True)
    fast = runner.wrap(function)
    before = [fast(X), fast(X)][-1]
    change()
    assert not torch.equal(before, function(X))
    torch.testing.assert_close([fast(X), fast(X)], [function(X)] * 2)
    assert runner.report()["stages"][0]["replays"] >= 2


@pytest.mark.parametrize("kind", WATCHED)
def test_a_change_is_followed(kind):
    read, change = WATCHED[kind]()
    assert_followed(lambda x: x * read(), change)


def test_an_environment_variable_is_followed(monkeypatch):
    assert_followed(lambda x: x * float(os.getenv("GAIN", "2")), lambda: monkeypatch.setenv("GAIN", "5"))


def test_a_library_function_that_is_patched_later_is_followed(monkeypatch):
    assert_followed(nn.SiLU(), lambda: monkeypatch.setattr(nn.functional, "silu", lambda x, inplace: x * 7))


GAIN, QUEUE = contextvars.ContextVar("gain", default=2), queue.SimpleQueue()
UNREPEATABLE = {
    "time": lambda path: time.time(),
    "perf_counter": lambda path: time.perf_counter(),
    "datetime.now": lambda path: datetime.datetime.now().year,
    "read_text": lambda path: len(path.read_text()),
    "exists": lambda path: os.path.exists(path),
    "urandom": lambda path: os.urandom(1)[0],
    "print": lambda path: print("called") or 1,
    "logging": lambda path: logging.getLogger("user").warning("called") or 1,
    "ContextVar.get": lambda path: GAIN.get(),
    "qsize": lambda path: QUEUE.qsize(),
}


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_what_cannot_be_watched_runs_eagerly_and_is_named(name, tmp_path):
    (path := tmp_path / "gain").write_text("12")
    runner, use = sdgraph.GraphRunner("cpu"), UNREPEATABLE[name]
    fast = runner.wrap(lambda x: x * use(path))
    for _ in range(5):
        fast(X)
    (stage,), (fallback,) = runner.report()["stages"], runner.report()["fallbacks"]
    assert (stage["replays"], stage["eager_calls"]) == (0, 5) and name in fallback["error"]


def test_a_message_at_first_use_costs_no_graph(capsys):
    runner, announce = sdgraph.GraphRunner("cpu", strict=True), functools.cache(lambda: print("ready"))
    fast = runner.wrap(lambda x: announce() or x * 2)
    for _ in range(4):
        fast(X)
    assert capsys.readouterr().out == "ready\n" and runner.report()["stages"][0]["replays"] == 2


def test_too_many_objects_are_not_replayed(monkeypatch):
    monkeypatch.setattr(snapshot, "_MOST_OBJECTS", 15_000)
    table, runner = [2] * 20_000, sdgraph.GraphRunner("cpu")
    fast = runner.wrap(lambda x: x * table[7])
    for table[7] in (2, 3, 4):
        assert fast(X)[0] == table[7]
    assert "too many to watch" in runner.report()["fallbacks"][0]["error"]


def test_a_running_profiler_goes_on():
    def afterwards():
        pass

    runner = sdgraph.GraphRunner("cpu", strict=True)
    with cProfile.Profile() as profile:
        runner.wrap(lambda x: x * 2)(X)
        afterwards()
    assert afterwards.__code__ in [entry.code for entry in profile.getstats()] and sys.getprofile() is None
    assert runner.report()["stages"][0]["captures"] == 1
