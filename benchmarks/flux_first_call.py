"""The first call of a full-size FLUX.1 transformer from an empty cache, against a replay and an eager step.

    python benchmarks/flux_first_call.py weights.bin [--depth 19 38]

The weights are random bfloat16 values in a memory-mapped file of 24 GB, which is written if it doesn't exist.
The step is for 512 px and 256 tokens of prompt.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import diffusers
import torch
from torch import nn

import sdgraph
from sdgraph.host.memory import peak_resident_bytes
from sdgraph.host.processor import processor_name


def mapped_flux(path, depth):
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(num_layers=depth[0], num_single_layers=depth[1]).eval()
    matrices = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    sizes, generator = [layer.weight.numel() for layer in matrices], torch.Generator().manual_seed(0)
    if not path.exists() or path.stat().st_size < 2 * sum(sizes):
        noise = (torch.randn(max(sizes) + len(sizes), generator=generator) * 0.01).bfloat16().view(torch.int16)
        with path.open("wb") as file:
            for start, size in enumerate(sizes):
                file.write(noise[start : start + size].numpy())
    stored = torch.from_file(str(path), shared=False, size=sum(sizes), dtype=torch.bfloat16)
    for layer, weight in zip(matrices, stored.split(sizes), strict=True):
        layer.weight = nn.Parameter(weight.view(layer.weight.shape), requires_grad=False)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.is_meta:
                setattr(module, name, nn.Parameter(torch.full(weight.shape, float(name == "weight")).bfloat16(), False))
    return model


def timed(work):
    started = time.perf_counter()
    return work()[0].float(), round(time.perf_counter() - started, 1)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--depth", type=int, nargs=2, default=(19, 38), metavar=("DOUBLE", "SINGLE"))
    options = parser.parse_args()
    model = mapped_flux(options.file, options.depth)
    values = [torch.randn(1, 1024, 64), torch.randn(1, 256, 4096), torch.randn(1, 768), torch.ones(1) / 2]
    call = (*(value.bfloat16() for value in values), torch.rand(1024, 3) * 32, torch.zeros(256, 3))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SDGRAPH_CACHE_DIR"] = cache
        runner = sdgraph.GraphRunner("cpu", strict=True)
        wrapped = runner.wrap(model)
        _, first = timed(lambda: wrapped(*call))
        actual, replay = timed(lambda: wrapped(*call))
    expected, eager = timed(lambda: model(*call))
    report = runner.report()
    facts = {"first_call_seconds": first, "replay_seconds": replay, "eager_seconds": eager}
    facts |= {"error": float((actual - expected).norm() / expected.norm()), "peak_gb": peak_resident_bytes() / 1e9}
    facts |= {name: report["stages"][0][name] for name in ("blocks", "captured_share", "arithmetic")}
    print(json.dumps({"processor": processor_name(), **facts, "start_seconds": report["start_seconds"]}))


if __name__ == "__main__":
    main()
