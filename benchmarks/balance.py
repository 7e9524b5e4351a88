"""How evenly the C kernels' work would be shared among 8, 32 and 64 threads, for a full-size step or VAE decode.

It needs no such machine. The work is split for that many threads, and the parts run one after another. Each part's
time is booked to the thread that would have taken it. Memory bandwidth and the time to wake threads are left out.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from contenders import wrapped

from sdgraph.runtime.targets.cpu.kernels import operators

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.variants import ManyThreads


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ckpt")
    parser.add_argument("work", choices=["step", "vae"])
    parser.add_argument("--config", default="configs/stable-diffusion/v2-inference-v.yaml")
    parser.add_argument("--size", type=int, default=512)
    (call := wrapped(parser.parse_args(), precision="mixed"))()
    with tempfile.TemporaryDirectory() as folder:
        many, work_alone = ManyThreads(folder, timed=True), None
    operators.use(many.kernels)
    for threads in (1, 8, 32, 64):
        with mock.patch.object(torch, "get_num_threads", return_value=threads):
            call()
        work, duration = many.work_and_duration()
        work_alone = work_alone or work
        # Smaller blocks are less efficient, so the total work grows with the number of threads.
        figures = {"busy_share": work / duration / threads, "work_against_one_thread": work / work_alone}
        print(
            json.dumps({"threads": threads, **{name: round(value, 2) for name, value in figures.items()}}), flush=True
        )


if __name__ == "__main__":
    main()
