"""The checks that every backend must pass: one for each way in which replay can differ from eager.

`sdgraph selftest` runs them on the user's hardware, and the test suite on every backend and test double.
"""

from __future__ import annotations

import copy
import io
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, redirect_stderr
from typing import Any

import torch
from torch import Tensor, nn

from sdgraph.runtime.policy import EAGER, HOST
from sdgraph.runtime.runner import GraphRunner, engine_of


class ConformanceError(Exception):
    pass


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ConformanceError(otherwise)


class Subject:
    """A fresh runner for one check."""

    def __init__(self, device: str, backend: str) -> None:
        self.runner = GraphRunner(device, backend, strict=True)
        self._device = engine_of(self.runner).device
        self._generator = torch.Generator().manual_seed(0)
        self.top = engine_of(self.runner).fallback_chain("", self._device)[0]

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def layer(self) -> nn.Module:
        layer = nn.Linear(8, 8).eval()
        layer.weight.copy_(self.random(8, 8))
        layer.bias.copy_(self.random(8))
        return layer

    def wrap(self, target: Callable[..., Any]) -> Any:
        """A module is copied, so the one passed in stays on the CPU as the truth."""
        if isinstance(target, nn.Module):
            target = copy.deepcopy(target).to(self.runner.device)
        return self.runner.wrap(target, "check")

    def up(self, tensor: Tensor) -> Tensor:
        return self._device.upload(tensor.clone())

    def same(self, actual: Tensor, expected: Tensor, what: str) -> None:
        actual = actual.cpu()
        _require((actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"{what}: another shape or type")
        error = float((actual.double() - expected).norm() / expected.double().norm().clamp(min=1e-9))
        _require(error <= self._device.float32_tolerance, f"{what}: relative error {error:.2g}")

    def captured(self, programs: int) -> None:
        """The top rung did the work, with this many programs."""
        stages = self.runner.report()["stages"]
        _require({stage["backend"] for stage in stages} == {self.top}, f"it didn't all run on {self.top}")
        if self.top not in (EAGER, HOST):
            captures = sum(stage["captures"] - stage["rebuilds"] for stage in stages)
            _require(captures == programs, f"{captures} captures, not {programs}")
            _require(not any(stage["eager_calls"] for stage in stages), "some calls ran eagerly")

    @contextmanager
    def expecting_fallbacks(self) -> Iterator[None]:
        """These failures are provoked, so what sdgraph and torch say of them would only alarm."""
        ladder, disabled = engine_of(self.runner).fallbacks, logging.root.manager.disable
        ladder.strict = False
        logging.disable()
        try:
            with redirect_stderr(io.StringIO()):
                yield
        finally:
            ladder.strict = True
            logging.disable(disabled)


class _Block(nn.Module):
    """One of each kind of layer in a UNet."""

    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm, self.gate = nn.Conv2d(4, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.Linear(16, 32)
        self.projections = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        x = nn.functional.silu(self.norm(self.conv(x) + time.sin()))
        tokens = x.flatten(2).transpose(1, 2)
        query, key, value = (layer(tokens).unflatten(2, (2, 8)).transpose(1, 2) for layer in self.projections)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        left, right = self.gate(mixed).chunk(2, -1)
        x = x + (left * nn.functional.gelu(right)).transpose(1, 2).reshape(x.shape)
        return nn.functional.interpolate(x, scale_factor=2.0)


def unet_layers(subject: Subject) -> None:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        block = _Block().eval()
    fast = subject.wrap(block)
    for _ in range(3):
        x, time = subject.random(2, 4, 8, 8), subject.random(1)
        subject.same(fast(subject.up(x), subject.up(time)), block(x, time), "a UNet block")
    subject.captured(1)


def cache_key(subject: Subject) -> None:
    fast, x = subject.wrap(lambda x, step: x + step), subject.random(4, 4)
    whole = torch.arange(16, dtype=torch.int32).reshape(4, 4)
    # A row would broadcast into the square's buffer; 1 and 1.0 are equal, but give other types.
    for tensor, step in [(x, 1), (x[:1], 1), (whole, 1), (whole, 1.0)] * 2:
        subject.same(fast(subject.up(tensor), step), tensor + step, f"{tensor.dtype} {tuple(tensor.shape)} + {step}")
    subject.captured(4)


def output_aliasing(subject: Subject) -> None:
    fast, inputs = subject.wrap(lambda x: (x * 2, x.clone())), [subject.random(8) for _ in range(3)]
    placed = [subject.up(x) for x in inputs]
    results = [fast(x) for x in placed]
    for x, on_device, (doubled, copied) in zip(inputs, placed, results, strict=True):
        subject.same(doubled, x * 2, "a result after later calls")
        copied.zero_()
        subject.same(on_device, x, "an input after its copy was overwritten")
    subject.captured(1)


def input_aliasing(subject: Subject) -> None:
    def swap(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return b + 1, a - b

    fast, start = subject.wrap(swap), subject.random(8)
    first = subject.up(start)
    actual, expected = (first, first), (start, start)
    for _ in range(4):
        actual, expected = fast(*actual), swap(*expected)
    subject.same(torch.stack([part.cpu() for part in actual]), torch.stack(expected), "outputs fed back as inputs")
    subject.same(first, start, "the first call's input")
    subject.captured(2)  # one for the call that passed one tensor twice


def baked_python_values(subject: Subject) -> None:
    fast, x = subject.wrap(lambda x, scale, shift: x * scale + shift), subject.random(8)
    for scale, shift in [(7.5, 1), (1.0, 1), (0.0, 1), (3.0, 2)]:
        subject.same(fast(subject.up(x), subject.up(torch.tensor(scale)), shift), x * scale + shift, f"scale {scale}")
    subject.captured(2)  # one for each whole number, whatever the tensor holds


def strengths(subject: Subject) -> None:
    fast, x = subject.wrap(lambda x, scale: x + x.sin() * scale / 2), subject.random(8)
    for scale in (0.5, 0.75, 0.5, -2.0):
        subject.same(fast(subject.up(x), scale), x + x.sin() * scale / 2, f"strength {scale}")
    subject.captured(3 if subject.top.endswith(":plain") else 1)


def side_effects(subject: Subject) -> None:
    def accumulate(x: Tensor, cache: list[Tensor]) -> Tensor:
        cache[0] = cache[0] + x
        seen.extend([x] if len(cache) > 1 else [])
        return cache[0] * 2

    seen: list[Tensor] = []
    fast, x = subject.wrap(accumulate), subject.random(8)
    cache = [subject.up(x)]
    for calls in (2, 3, 4):
        subject.same(fast(subject.up(x), cache), 2 * calls * x, "the result of a stage that stores into a list")
    subject.captured(1)
    with subject.expecting_fallbacks():
        for _ in range(3):
            fast(subject.up(x), [subject.up(x), subject.up(x)])
    _require(len(seen) == 3, f"a closure's list got {len(seen)} items in 3 calls")


def in_place_mutation(subject: Subject) -> None:
    fast, counter = subject.wrap(lambda counter: counter.add_(1) * 2), torch.zeros(4, device=subject.runner.device)
    with subject.expecting_fallbacks():
        for calls in (1.0, 2.0, 3.0):
            subject.same(fast(counter), torch.full((4,), 2 * calls), "the result of a stage that writes to its input")
            subject.same(counter, torch.full((4,), calls), "an input that is written once per call")


def weights_moved_or_swapped(subject: Subject) -> None:
    layer, x = subject.layer(), subject.random(2, 8)
    fast = subject.wrap(layer)

    def edit_through_data(module: Any) -> None:
        module.weight.data[3:5] += 4
        subject.runner.refresh()

    edits: dict[str, Callable[[Any], object]] = {
        "no edit": lambda module: None,
        "an edit in place": lambda module: module.weight.mul_(-2),
        "an edit through .data": edit_through_data,
        "a new parameter": lambda module: setattr(module, "weight", nn.Parameter(module.weight + 3)),
    }
    for what, edit in edits.items():
        edit(layer)
        edit(fast.sdgraph_target)
        with subject.expecting_fallbacks() if ".data" in what else nullcontext():  # a lazy graph may be built again
            subject.same(fast(subject.up(x)), layer(x), f"the result after {what}")
    subject.captured(2)  # only the new parameter needs a new program


def randomness(subject: Subject) -> None:
    fast, x = subject.wrap(lambda x: x + torch.randn_like(x)), subject.up(torch.zeros(64))
    with subject.expecting_fallbacks():
        draws = {tuple(fast(x).cpu().tolist()) for _ in range(3)}
    _require(len(draws) == 3, "a stage that draws noise gave the same noise again")


def memory_pools(subject: Subject) -> None:
    layer = subject.layer()
    fast, inputs = subject.wrap(layer), [subject.random(rows, 8) for rows in (2, 3, 2, 3, 3, 2)]
    for x, result in zip(inputs, [fast(subject.up(x)) for x in inputs], strict=True):
        subject.same(result, layer(x), "a result after other graphs ran")
    subject.captured(2)


def threads_and_streams(subject: Subject) -> None:
    inner = subject.wrap(lambda x: x * 3)
    outer, inputs = subject.wrap(lambda x: inner(x) + 1), [subject.random(8) for _ in range(24)]
    # On a lazy device, tensors of one thread join the graph of whichever thread flushes next.
    placed = [x.to(subject.runner.device) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(outer, placed))
    for x, result in zip(inputs, results, strict=True):
        subject.same(result, x * 3 + 1, "a result among other threads'")
    subject.captured(1)  # the inner stage ran inline


def failed_capture(subject: Subject) -> None:
    def branch(x: Tensor, index: Tensor) -> Tensor:
        return x * 2 if index.item() else -x  # 0 stays 0 when perturbed, so the check can't notice it frozen

    fast, x = subject.wrap(branch), subject.random(8)
    with subject.expecting_fallbacks():
        for index in map(torch.tensor, (0, 1, 0)):
            subject.same(fast(subject.up(x), subject.up(index)), branch(x, index), "a stage that branches on data")
    left = [entry["from"] for entry in subject.runner.report()["fallbacks"]]
    _require(len(left) == len(set(left)), "a rung that had failed was tried again")
    subject.same(subject.wrap(torch.tanh)(subject.up(x)), x.tanh(), "a capture after a failed one")


def late_errors(subject: Subject) -> None:
    layer, x = subject.layer(), subject.random(2, 8)
    fast = subject.wrap(layer)
    with subject.expecting_fallbacks():
        try:
            fast(subject.up(subject.random(2, 5)))
        except RuntimeError:
            pass
        else:
            raise ConformanceError("a call with a wrong shape raised nothing")
    subject.same(fast(subject.up(x)), layer(x), "a good call after a bad one")


def eager_is_no_way_out(subject: Subject) -> None:
    subject._device.probe()
    report = subject.runner.report()
    _require(not report["fallbacks"], f"the work moved to {report['device']}")


def silent_wrong_answers(subject: Subject) -> None:
    def fickle(x: Tensor) -> Tensor:
        return x * 1 if type(x) is Tensor else x + 5  # only a trace gets that, as if the backend had miscompiled it

    x = subject.random(8)
    with subject.expecting_fallbacks():
        subject.same(subject.wrap(fickle)(subject.up(x)), x, "a program that differs from eager")


CHECKS: tuple[Callable[[Subject], None], ...] = (
    eager_is_no_way_out,
    unet_layers,
    cache_key,
    output_aliasing,
    input_aliasing,
    baked_python_values,
    strengths,
    side_effects,
    in_place_mutation,
    weights_moved_or_swapped,
    randomness,
    memory_pools,
    threads_and_streams,
    failed_capture,
    late_errors,
    silent_wrong_answers,
)


def run_check(check: Callable[[Subject], None], device: str, backend: str) -> Subject:
    """Raise if the backend fails the check."""
    subject = Subject(device, backend)
    with torch.no_grad():
        check(subject)
    return subject
