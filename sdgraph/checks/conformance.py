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
    """The device and backend under test, with a fresh runner and the assertions that the checks share."""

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
        """Wrap a function, or a copy of a module. The original module stays on the CPU as the reference."""
        if isinstance(target, nn.Module):
            target = copy.deepcopy(target).to(self.runner.device)
        return self.runner.wrap(target, "check")

    def upload(self, tensor: Tensor) -> Tensor:
        return self._device.upload(tensor.clone())

    def assert_close(self, actual: Tensor, expected: Tensor, what: str) -> None:
        actual = actual.cpu()
        _require((actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"{what}: wrong shape or dtype")
        error = float((actual.double() - expected).norm() / expected.double().norm().clamp(min=1e-9))
        _require(error <= self._device.float32_tolerance, f"{what}: relative error {error:.2g}")

    def assert_captures(self, programs: int) -> None:
        """Assert that every call ran on the requested backend, and that this many programs were built."""
        stages = self.runner.report()["stages"]
        _require({stage["backend"] for stage in stages} == {self.top}, f"not every call ran on {self.top}")
        if self.top not in (EAGER, HOST):
            captures = sum(stage["captures"] + stage["rebinds"] - stage["rebuilds"] for stage in stages)
            _require(captures == programs, f"{captures} captures, not {programs}")
            _require(not any(stage["eager_calls"] for stage in stages), "some calls ran eagerly")

    @contextmanager
    def expecting_fallbacks(self) -> Iterator[None]:
        """Allow fallbacks, and silence their logs: the check provokes them, so they would only alarm the user."""
        fallbacks, disabled = engine_of(self.runner).fallbacks, logging.root.manager.disable
        fallbacks.strict = False
        logging.disable()
        try:
            with redirect_stderr(io.StringIO()):
                yield
        finally:
            fallbacks.strict = True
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


def unet_layers_match_eager(subject: Subject) -> None:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        block = _Block().eval()
    fast = subject.wrap(block)
    for _ in range(3):
        x, time = subject.random(2, 4, 8, 8), subject.random(1)
        subject.assert_close(fast(subject.upload(x), subject.upload(time)), block(x, time), "a UNet block")
    subject.assert_captures(1)


def new_shape_or_dtype_gets_a_new_graph(subject: Subject) -> None:
    fast, x = subject.wrap(lambda x, step: x + step), subject.random(4, 4)
    integers = torch.arange(16, dtype=torch.int32).reshape(4, 4)
    # A 1x4 input would silently broadcast into the 4x4 input buffer. 1 == 1.0, but they give different dtypes.
    for tensor, step in [(x, 1), (x[:1], 1), (integers, 1), (integers, 1.0)] * 2:
        subject.assert_close(
            fast(subject.upload(tensor), step), tensor + step, f"{tensor.dtype} {tuple(tensor.shape)} + {step}"
        )
    subject.assert_captures(4)


def outputs_survive_later_calls(subject: Subject) -> None:
    fast, inputs = subject.wrap(lambda x: (x * 2, x.clone())), [subject.random(8) for _ in range(3)]
    uploaded = [subject.upload(x) for x in inputs]
    results = [fast(x) for x in uploaded]
    for x, on_device, (doubled, copied) in zip(inputs, uploaded, results, strict=True):
        subject.assert_close(doubled, x * 2, "a result after later calls")
        copied.zero_()
        subject.assert_close(on_device, x, "an input after its copy was overwritten")
    subject.assert_captures(1)


def outputs_can_be_fed_back(subject: Subject) -> None:
    def swap(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return b + 1, a - b

    fast, start = subject.wrap(swap), subject.random(8)
    first = subject.upload(start)
    actual, expected = (first, first), (start, start)
    for _ in range(4):
        actual, expected = fast(*actual), swap(*expected)
    subject.assert_close(
        torch.stack([part.cpu() for part in actual]), torch.stack(expected), "outputs fed back as inputs"
    )
    subject.assert_close(first, start, "the first call's input")
    subject.assert_captures(2)  # one for the call that passed one tensor twice


def scalar_arguments_can_change(subject: Subject) -> None:
    fast, x = subject.wrap(lambda x, scale, shift: x * scale + shift), subject.random(8)
    for scale, shift in [(7.5, 1), (1.0, 1), (0.0, 1), (3.0, 2)]:
        subject.assert_close(
            fast(subject.upload(x), subject.upload(torch.tensor(scale)), shift), x * scale + shift, f"scale {scale}"
        )
    subject.assert_captures(2)  # one for each value of the int; the tensor's value needs none


def float_arguments_share_a_graph(subject: Subject) -> None:
    fast, x = subject.wrap(lambda x, scale: x + x.sin() * scale / 2), subject.random(8)
    for scale in (0.5, 0.75, 0.5, -2.0):
        subject.assert_close(fast(subject.upload(x), scale), x + x.sin() * scale / 2, f"strength {scale}")
    subject.assert_captures(3 if subject.top.endswith(":plain") else 1)


def side_effects_are_kept(subject: Subject) -> None:
    def accumulate(x: Tensor, cache: list[Tensor]) -> Tensor:
        cache[0] = cache[0] + x
        seen.extend([x] if len(cache) > 1 else [])
        return cache[0] * 2

    seen: list[Tensor] = []
    fast, x = subject.wrap(accumulate), subject.random(8)
    cache = [subject.upload(x)]
    for calls in (2, 3, 4):
        subject.assert_close(
            fast(subject.upload(x), cache), 2 * calls * x, "the result of a stage that stores into a list"
        )
    subject.assert_captures(1)
    with subject.expecting_fallbacks():
        for _ in range(3):
            fast(subject.upload(x), [subject.upload(x), subject.upload(x)])
    _require(len(seen) == 3, f"a closure's list got {len(seen)} items in 3 calls")


def in_place_writes_are_kept(subject: Subject) -> None:
    fast, counter = subject.wrap(lambda counter: counter.add_(1) * 2), torch.zeros(4, device=subject.runner.device)
    with subject.expecting_fallbacks():
        for calls in (1.0, 2.0, 3.0):
            subject.assert_close(
                fast(counter), torch.full((4,), 2 * calls), "the result of a stage that writes to its input"
            )
            subject.assert_close(counter, torch.full((4,), calls), "an input that is written once per call")


def weight_changes_are_followed(subject: Subject) -> None:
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
            subject.assert_close(fast(subject.upload(x)), layer(x), f"the result after {what}")
    subject.assert_captures(2)  # only the new parameter needs a new program


def random_numbers_stay_random(subject: Subject) -> None:
    fast, x = subject.wrap(lambda x: x + torch.randn_like(x)), subject.upload(torch.zeros(64))
    with subject.expecting_fallbacks():
        draws = {tuple(fast(x).cpu().tolist()) for _ in range(3)}
    _require(len(draws) == 3, "a stage that draws noise gave the same noise again")


def graphs_keep_separate_outputs(subject: Subject) -> None:
    layer = subject.layer()
    fast, inputs = subject.wrap(layer), [subject.random(rows, 8) for rows in (2, 3, 2, 3, 3, 2)]
    for x, result in zip(inputs, [fast(subject.upload(x)) for x in inputs], strict=True):
        subject.assert_close(result, layer(x), "a result after other graphs ran")
    subject.assert_captures(2)


def concurrent_calls_work(subject: Subject) -> None:
    inner = subject.wrap(lambda x: x * 3)
    outer, inputs = subject.wrap(lambda x: inner(x) + 1), [subject.random(8) for _ in range(24)]
    # On a lazy device, tensors of one thread join the graph of whichever thread flushes next.
    uploaded = [x.to(subject.runner.device) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(outer, uploaded))
    for x, result in zip(inputs, results, strict=True):
        subject.assert_close(result, x * 3 + 1, "a result while other threads were calling")
    subject.assert_captures(1)  # the inner stage ran inline


def failed_capture_falls_back(subject: Subject) -> None:
    def branch(x: Tensor, index: Tensor) -> Tensor:
        # The check against eager perturbs inputs but leaves 0 as 0, so it can't see that the branch was frozen.
        return x * 2 if index.item() else -x

    fast, x = subject.wrap(branch), subject.random(8)
    with subject.expecting_fallbacks():
        for index in map(torch.tensor, (0, 1, 0)):
            subject.assert_close(
                fast(subject.upload(x), subject.upload(index)), branch(x, index), "a stage that branches on data"
            )
    failed_backends = [entry["from"] for entry in subject.runner.report()["fallbacks"]]
    _require(len(failed_backends) == len(set(failed_backends)), "a backend that had failed was tried again")
    subject.assert_close(subject.wrap(torch.tanh)(subject.upload(x)), x.tanh(), "a capture after a failed one")


def errors_reach_the_caller(subject: Subject) -> None:
    layer, x = subject.layer(), subject.random(2, 8)
    fast = subject.wrap(layer)
    with subject.expecting_fallbacks():
        try:
            fast(subject.upload(subject.random(2, 5)))
        except RuntimeError:
            pass
        else:
            raise ConformanceError("a call with a wrong shape raised nothing")
    subject.assert_close(fast(subject.upload(x)), layer(x), "a good call after a bad one")


def device_can_compute(subject: Subject) -> None:
    subject._device.probe()
    report = subject.runner.report()
    _require(not report["fallbacks"], f"the work moved to {report['device']}")


def wrong_programs_are_rejected(subject: Subject) -> None:
    def differs_when_traced(x: Tensor) -> Tensor:
        # Only a tracer's tensor subclass takes the second branch, which imitates a miscompilation.
        return x * 1 if type(x) is Tensor else x + 5

    x = subject.random(8)
    with subject.expecting_fallbacks():
        subject.assert_close(
            subject.wrap(differs_when_traced)(subject.upload(x)), x, "a program that differs from eager"
        )


# `sdgraph selftest` prints these functions' names, so each name states what must hold.
CHECKS: tuple[Callable[[Subject], None], ...] = (
    device_can_compute,
    unet_layers_match_eager,
    new_shape_or_dtype_gets_a_new_graph,
    outputs_survive_later_calls,
    outputs_can_be_fed_back,
    scalar_arguments_can_change,
    float_arguments_share_a_graph,
    side_effects_are_kept,
    in_place_writes_are_kept,
    weight_changes_are_followed,
    random_numbers_stay_random,
    graphs_keep_separate_outputs,
    concurrent_calls_work,
    failed_capture_falls_back,
    errors_reach_the_caller,
    wrong_programs_are_rejected,
)


def run_check(check: Callable[[Subject], None], device: str, backend: str) -> Subject:
    """Raise if the backend fails the check."""
    subject = Subject(device, backend)
    with torch.no_grad():
        check(subject)
    return subject
