"""Seconds from loaded weights to the end of the first step: with an empty cache, then in a second process."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time


def first_step(options):
    import torch
    from contenders import CONTENDERS, stock_work

    module, inputs = stock_work(options.ckpt, options.config, "step", options.size)
    with torch.no_grad():
        started = time.perf_counter()
        call = CONTENDERS[options.child](module, inputs)
        call()
        result = {"runtime": options.child, "seconds": time.perf_counter() - started}
    if hasattr(call, "runner"):
        result |= {key: call.runner.report()["stages"][0][key] for key in ("graph", "check")}
    print(json.dumps(result), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ckpt")
    parser.add_argument("--config", default="configs/stable-diffusion/v2-inference-v.yaml")
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--runtimes", nargs="+", default=["sdgraph", "torch.compile"])
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return first_step(options)
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"SDGRAPH_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor"}
        for state in ("cold", "warm"):
            for runtime in options.runtimes:
                print(state, end=" ", flush=True)
                subprocess.run([sys.executable, *sys.argv, "--child", runtime], env=variables, check=True)


if __name__ == "__main__":
    main()
