"""Times one stock diffusers module under each runtime, in turns, on the CPU in float32.

sdgraph goes through GraphRunner.wrap, so it gets no help from hoisting per request.
"""

import argparse
import json
import statistics
import time

import torch
from contenders import CONTENDERS, stock_work


def interleave(calls, rounds):
    """Return each call's median seconds."""
    seconds = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times) for name, times in seconds.items()}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ckpt")
    parser.add_argument("work", choices=["step", "vae"])
    parser.add_argument("--config", default="configs/stable-diffusion/v2-inference-v.yaml")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="*", default=["torch.compile", "openvino"], help="each needs 4 to 8 GB")
    options = parser.parse_args()
    module, inputs = stock_work(options.ckpt, options.config, options.work, options.size)
    calls, first = {}, {}
    for name in ("stock", "sdgraph", *options.peers):
        calls[name] = CONTENDERS[name](module, inputs)
        first[name] = calls[name]()
    for name, seconds in interleave(calls, options.rounds).items():
        error = float((first[name] - first["stock"]).norm() / first["stock"].norm())
        worst = float((first[name] - first["stock"]).abs().max() / first["stock"].square().mean().sqrt())
        print(json.dumps({"work": options.work, "runtime": name, "seconds": seconds, "l2": error, "worst": worst}))


if __name__ == "__main__":
    main()
