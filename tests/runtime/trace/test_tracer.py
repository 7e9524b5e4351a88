"""A traced graph holds no writes, and still gives what code with views and writes gives."""

import random

import pytest
import torch

import sdgraph
from tests import reference

VIEWS = [
    lambda t: t[1:],
    lambda t: t[..., ::2],
    lambda t: t[0] if t.dim() > 1 else t,
    lambda t: t.transpose(0, -1),
    lambda t: t.unsqueeze(0),
    lambda t: t.flatten(),
    lambda t: t.contiguous(),
    lambda t: t.chunk(2, -1)[-1],
    lambda t: t.detach(),
    lambda t: t.clone(),
    lambda t: t.diagonal() if t.dim() > 1 else t,
]
WRITES = [
    lambda t, x: t.add_(1),
    lambda t, x: t.mul_(x.mean()),
    lambda t, x: t.fill_(3),
    lambda t, x: t.zero_(),
    lambda t, x: t.copy_(x.sum()),
    lambda t, x: t.clamp_(-0.5, 0.5),
    lambda t, x: t.masked_fill_(t > 0, -1),
    lambda t, x: t.__setitem__(t < 0, 2.0),
    lambda t, x: t.__setitem__(..., x[0, 0, 0]),
    lambda t, x: torch.sin(t.clone(), out=t),
    lambda t, x: torch.nn.functional.silu(t, inplace=True),
]


@torch.no_grad()
@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_views_and_writes(seed):
    dice = random.Random(seed)
    steps = [(dice.randrange(100), dice.choice(VIEWS), dice.choice([None, *WRITES])) for _ in range(8)]

    def stage(x):
        tensors = [x * 2, torch.arange(24.0).reshape(2, 3, 4)]
        for place, view, write in steps:
            if (tensor := view(tensors[place % len(tensors)])).numel():
                tensors.append(tensor)
                if write:
                    write(tensor, x)
        return [tensor + 1 for tensor in tensors]

    runner = sdgraph.GraphRunner("cpu", strict=True)
    fast = runner.wrap(stage)
    for x in torch.randn(2, 4, 4, 6, generator=torch.Generator().manual_seed(seed)):
        torch.testing.assert_close(fast(x), stage(x))
    assert runner.report()["stages"][0]["replays"] == 1


NUMBERS = (0.75, 0.25, 0.0, 1.0, 0.75, 0.3)  # five different values
every_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int64], ids=str)
# Each use of a number, and how many graphs NUMBERS need: first where the number can be a float32 input of the graph,
# and then for float64 and int64 tensors, where it is compiled in. Values that give the same graph share a capture.
USES = {
    "factor": (lambda x, s: x * s, 1, 5),
    "arithmetic": (lambda x, s: (1 - s) * x + s**2, 1, 5),
    "numerator": (lambda x, s: s / (x + 9), 1, 5),
    "branch": (lambda x, s: x * s if s else x, 2, 5),
    "keyword": (lambda x, s: x.clamp(max=s), 5, 5),
    "size": (lambda x, s: x[: int(s * 4)], 4, 4),
    "factor of a scalar tensor": (lambda x, s: x.sum() * s, 5, 5),
    "max": (lambda x, s: x * max(s, 0.5), 2, 3),
    "new tensor": (lambda x, s: x * torch.tensor(s), 5, 5),
    "text": (lambda x, s: x * len(f"{s}"), 2, 2),
    "result": (lambda x, s: (x * isinstance(s, float), s * 2), 5, 5),
}


@torch.no_grad()
def report_after_every_number(use, dtype):
    runner, x = sdgraph.GraphRunner("cpu"), torch.arange(8).to(dtype)
    fast = runner.wrap(use)
    for number in NUMBERS:
        torch.testing.assert_close(fast(x, number), use(x, number))
    return runner.report()


@every_type
@pytest.mark.parametrize("use, as_input, compiled_in", USES.values(), ids=USES)
def test_whatever_code_does_with_a_number(use, as_input, compiled_in, dtype):
    report = report_after_every_number(use, dtype)
    reference.assert_ran_on(report, "fx")
    (stage,), captures = report["stages"], as_input if dtype in (torch.float32, torch.bfloat16) else compiled_in
    assert (stage["captures"], stage["replays"]) == (captures, len(NUMBERS) - captures)


@every_type
def test_code_that_asks_for_a_numbers_exact_type_fails_the_check_and_runs_eagerly(dtype):
    report = report_after_every_number(lambda x, s: x * (2 if type(s) is float else 3), dtype)
    assert [(entry["to"], entry["kind"]) for entry in report["fallbacks"]] == [("eager", "result_mismatch")]
    assert [(stage["replays"], stage["eager_calls"]) for stage in report["stages"]] == [(0, len(NUMBERS))]
