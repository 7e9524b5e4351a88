"""The host's time for one block of a replay by block, without the time of the block's own operators.

    python benchmarks/block_overhead.py

The model is a FLUX transformer of full depth and tiny width, so its blocks have the real number of submodules and
weights. Each block's program is replaced by its recorded outputs. The time of the same forward pass with blocks that
return those outputs directly is subtracted.
"""

import argparse
import time

import diffusers
import torch

import sdgraph
from sdgraph.host.processor import processor_name
from sdgraph.runtime.blocks import finding
from sdgraph.runtime.runner import engine_of
from sdgraph.runtime.weights.store import WeightStore


def best_seconds(work, rounds=200):
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return sorted(times)[rounds // 10]


@torch.no_grad()
def measure(watches_contents):
    if not watches_contents:  # as on a GPU
        weights_of = WeightStore.weights_of
        WeightStore.weights_of = lambda self, tensors, watches_contents: weights_of(self, tensors, False)
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    model = diffusers.FluxTransformer2DModel(in_channels=4, axes_dims_rope=(2, 2, 4), **sizes).eval()
    call = (
        torch.randn(1, 4, 4),
        torch.randn(1, 2, 16),
        torch.randn(1, 16),
        torch.ones(1),
        *torch.zeros(6, 3).split([4, 2]),
    )
    finding._DEEP_PARAMETERS = 0
    runner = sdgraph.GraphRunner("cpu", strict=True)
    wrapped, layers = runner.wrap(model), [*model.transformer_blocks, *model.single_transformer_blocks]
    wrapped(*call), wrapped(*call)
    text, image = torch.randn(1, 2, 16), torch.randn(1, 4, 16)
    for shared in engine_of(runner).programs.live_blocks():
        for capture in shared.captures:
            outputs = [
                torch.empty_strided(like.shape, strides)
                for like, strides in zip((text, image), capture.program.bound.graph.output_strides, strict=True)
            ]
            capture.program.main = lambda *arguments, outputs=outputs: outputs
    by_block = best_seconds(lambda: wrapped(*call))
    assert runner.report()["stages"][0]["captures"] == 1
    for layer in layers:
        layer.forward = lambda **arguments: (text, image)
    return (by_block - best_seconds(lambda: model(*call))) / len(layers)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(processor_name())
    for watches_contents, label in (
        (True, "weights' contents watched, as on a CPU"),
        (False, "not watched, as on a GPU"),
    ):
        print(f"{measure(watches_contents) * 1e6:.0f} microseconds a block; {label}")
