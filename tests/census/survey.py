"""Runs one pipeline against its stock twin, and says what was captured."""

import torch

import sdgraph
from tests.census import large, setups, transformers, unets

BUILDERS = unets.PIPELINES | transformers.PIPELINES | large.PIPELINES
NAMES = [*BUILDERS, *setups.SETUPS]
DENOISERS = ("unet_step", "transformer")


def build(name):
    builder, change = setups.SETUPS.get(name) or (BUILDERS[name], lambda pipe: None)
    pipe, options = seeded(builder)
    change(pipe)
    return pipe, options


def seeded(builder):
    torch.manual_seed(0)
    pipe, options = builder()
    pipe.set_progress_bar_config(disable=True)
    for network in setups.networks(pipe):
        wake(network.eval())
    return pipe, options


def wake(module):
    """Layers that start at zero would hide whatever feeds them."""
    for parameter in module.parameters():
        if not parameter.any():
            parameter.data.normal_(std=0.05)


def draw(pipe, options, seed=0, **changes):
    """Return the pictures, and the sound if there is any."""
    torch.manual_seed(seed)
    settings = {"num_inference_steps": 3, "output_type": "np", "generator": torch.Generator().manual_seed(seed)}
    return [torch.as_tensor(part).cpu() for part in pipe(**settings | options | changes).values()]


def compare(fast, stock, seed=0, **changes):
    """Each of `fast` and `stock` is a pipeline with the arguments of a request."""
    expected = draw(*stock, seed, **changes)
    assert expected[0].std() > 0.01
    torch.testing.assert_close(draw(*fast, seed, **changes), expected, rtol=0, atol=1e-3)


def run(name):
    """Return the reports after each of three requests. Their pictures equal stock's, as do those after `decelerate`."""
    stock, fast, reports = build(name), build(name), []
    runner = sdgraph.accelerate(fast[0])
    for seed in (1, 2, 3):
        compare(fast, stock, seed)
        reports.append(runner.report())
    sdgraph.decelerate(fast[0])
    torch.testing.assert_close(draw(*fast), draw(*stock), rtol=0, atol=0)
    return reports


def total(report, key, stage=None):
    return sum(entry[key] for entry in report["stages"] if stage in (None, entry["stage"]))


def stages(report):
    return list(dict.fromkeys(entry["stage"] for entry in report["stages"]))


def replayed(before, after):
    """The stages whose every call between two reports was a replay."""
    return [
        stage
        for stage in stages(after)
        if total(after, "replays", stage) > total(before, "replays", stage)
        and all(total(after, key, stage) == total(before, key, stage) for key in ("captures", "eager_calls"))
    ]


def share(report, stages=DENOISERS):
    """The lowest captured share among these stages' shapes."""
    return min(entry["captured_share"] for entry in report["stages"] if entry["stage"] in stages)


def row(name, report):
    by_block = list(dict.fromkeys(entry["stage"] for entry in report["stages"] if entry["by_block_because"]))
    whole = [stage for stage in stages(report) if stage not in by_block and total(report, "replays", stage)]
    failed = sorted({fallback["shape"] or fallback["stage"] for fallback in report["fallbacks"]})
    return f"| {name} | {', '.join(whole)} | {', '.join(by_block)} | {share(report):.2f} | {', '.join(failed)} |"
