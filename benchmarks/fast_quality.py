"""`--fast` on the demo model, beside exact runs with fewer steps: time, prompt accuracy and PSNR."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from peers import interleave

import sdgraph

sys.path.append(str(Path(__file__).resolve().parents[1]))
from training.judge import accuracy, draw_all


def psnr(picture, exact):
    error = np.square(np.asarray(picture, float) - np.asarray(exact, float)).mean()
    return 10 * np.log10(255**2 / max(error, 1e-4))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--fewer", type=int, nargs="+", default=[25])
    parser.add_argument("--sampler", default="ddim")
    options = parser.parse_args()
    pipe = sdgraph.load(device="cpu", strict=True)
    runs = {"exact 50": {"steps": 50}, "fast 50": {"steps": 50, "fast": True}}
    runs |= {f"exact {steps}": {"steps": steps} for steps in options.fewer}
    runs = {name: run | {"sampler": options.sampler} for name, run in runs.items()}
    pictures = {name: draw_all(pipe, options.count, 10_000, **run) for name, run in runs.items()}
    pipe(fast=True)
    for name, seconds in interleave({name: lambda run=run: pipe(**run) for name, run in runs.items()}, 9).items():
        mean = np.mean(list(map(psnr, pictures[name], pictures["exact 50"])))
        print(json.dumps({"run": name, "seconds": seconds, "accuracy": accuracy(pictures[name]), "psnr": mean}))


if __name__ == "__main__":
    main()
