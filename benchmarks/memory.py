"""The memory of a supervisor and its worker, over 1,000 demo pictures."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


def soak(options):
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder, "prompts.txt")
        prompts.write_text("".join(f"a red circle, number {number}\n" for number in range(1000)))
        flags = f"--use_graph --strict --steps {options.steps} --n_samples 1 --n_iter 1".split()
        command = [sys.executable, "-m", "sdgraph", "txt2img", *flags, "--from-file", prompts, "--outdir", folder]
        run = psutil.Popen(command, stderr=subprocess.DEVNULL)
        for count in (100, 250, 500, 750, 990):
            while not Path(folder, "samples", f"{count:05}.png").exists():
                if run.poll() is not None:
                    sys.exit("the run ended early")
                time.sleep(0.05)
            sizes = [process.memory_info().rss / 1e6 for process in (run, *run.children())]
            print(json.dumps({"pictures": count, "supervisor_and_worker_mb": sizes}), flush=True)
        sys.exit(run.wait())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    soak(parser.parse_args())
