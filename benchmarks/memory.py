"""Memory: `peak CKPT` against stock diffusers at 512 px, or `soak` over 1,000 demo pictures."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from sdgraph.host.memory import peak_resident_bytes


def peak(options):
    if not options.child:
        for runtime in ("stock", "sdgraph"):
            subprocess.run([sys.executable, *sys.argv, "--child", runtime], check=True)
        return
    if options.child == "stock":
        from stock_pipeline import StockPipeline

        StockPipeline(options.ckpt, options.config)("a picture", 2, 9.0, 512)
    else:
        import sdgraph

        sdgraph.load(options.ckpt, options.config, device="cpu", strict=True)("a picture", steps=2)
    print(json.dumps({"runtime": options.child, "peak_gb": peak_resident_bytes() / 1e9}))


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
    parser.add_argument("mode", choices=["peak", "soak"])
    parser.add_argument("ckpt", nargs="?")
    parser.add_argument("--config", default="configs/stable-diffusion/v2-inference-v.yaml")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    {"peak": peak, "soak": soak}[arguments.mode](arguments)
