"""Runs one pipeline against its stock twin, and says what was captured."""

import re

import torch

import sdgraph
from tests.census import transformers, unets

PIPELINES = unets.PIPELINES | transformers.PIPELINES | transformers.WITH_CACHES


def build(name):
    torch.manual_seed(0)
    pipe, options = PIPELINES[name]()
    pipe.set_progress_bar_config(disable=True)
    for component in pipe.components.values():
        if isinstance(component, torch.nn.Module):
            wake(component.eval())
    return pipe, options


def wake(module):
    """Layers that start at zero would hide whatever feeds them."""
    for parameter in module.parameters():
        if not parameter.any():
            parameter.data.normal_(std=0.05)


def draw(pipe, options, seed=0, **changes):
    torch.manual_seed(seed)
    settings = {"num_inference_steps": 3, "output_type": "np", "generator": torch.Generator().manual_seed(seed)}
    return torch.as_tensor(pipe(**settings | options | changes)[0])


def run(name):
    """Return the report, after two pictures that equal stock's, and a third after `decelerate`."""
    stock, fast = build(name), build(name)
    runner = sdgraph.accelerate(fast[0])
    for seed in (1, 2):
        expected = draw(*stock, seed)
        assert expected.std() > 0.01
        torch.testing.assert_close(draw(*fast, seed), expected, rtol=0, atol=1e-3)
    sdgraph.decelerate(fast[0])
    assert torch.equal(draw(*fast, 3), draw(*stock, 3))
    return runner.report()


def captured(report):
    """The stages that were captured, and have no shape which stays eager."""
    eager = {fallback["stage"] for fallback in report["fallbacks"]}
    return list(dict.fromkeys(s["stage"] for s in report["stages"] if s["captures"] and s["stage"] not in eager))


def row(name, report):
    reasons = {}
    for fallback in report["fallbacks"]:
        reason = re.sub(r"^\w+: (graph break: )?|,( which is data-dependent,)? at \S+:\d+: .*", "", fallback["error"])
        reasons.setdefault(fallback["stage"], re.sub(r"changes \S*?(\w+)(\[\d+\])?$", r"changes `\1`", reason))
    eager = "; ".join(f"{stage}: {reason}" for stage, reason in reasons.items())
    return f"| {name} | {', '.join(captured(report))} | {eager} |"
