"""Times pictures from the demo model, with 50 steps at batch size 1. Python's overhead dominates such small work."""

import json
import statistics
import timeit

import numpy as np
import torch._inductor.config  # noqa: F401
from contenders import frozen_compile
from stock_pipeline import StockPipeline

import sdgraph

PROMPT, STEPS, SCALE, SIZE = "a red circle on a white background", 50, 3.0, 128


def main():
    stock = StockPipeline("ckpt/demo.safetensors", "configs/demo.yaml")
    calls = {"stock": lambda: stock(PROMPT, STEPS, SCALE, SIZE)}
    for backend in ("fx", "compile"):
        pipe = sdgraph.load(device="cpu", backend=backend, strict=True)
        calls[f"sdgraph {backend}"] = lambda pipe=pipe: pipe(PROMPT, steps=STEPS, scale=SCALE)
    pictures = {name: np.asarray(call()[0], float) for name, call in calls.items()}
    compiled = stock.compiled(frozen_compile)  # this comes last, because freezing is a global setting
    calls["torch.compile"] = lambda: compiled(PROMPT, STEPS, SCALE, SIZE)
    pictures["torch.compile"] = np.asarray(calls["torch.compile"]()[0], float)
    rounds = [{name: timeit.timeit(call, number=1) for name, call in calls.items()} for _ in range(9)]
    for name in calls:
        seconds = statistics.median(times[name] for times in rounds)
        apart = np.abs(pictures[name] - pictures["stock"]).max()
        print(json.dumps({"work": "demo", "runtime": name, "seconds": seconds, "most_levels_from_stock": apart}))


if __name__ == "__main__":
    main()
