"""A 4-step picture by the command line: without graphs, with an empty cache, and with a warm one."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def run(label, folder, options, *flags):
    report = Path(folder, "report.json")
    command = [sys.executable, "-m", "sdgraph", "txt2img", "--ckpt", options.ckpt, "--config", options.config]
    command += ["--device", "cpu", "--strict", "--steps", "4", "--n_samples", "1", "--n_iter", "1"]
    command += ["--H", options.size, "--W", options.size, "--outdir", folder, "--report", report, *flags]
    started = time.perf_counter()
    variables = os.environ | {"SDGRAPH_CACHE_DIR": f"{folder}/cache"}
    subprocess.run(command, env=variables, check=True, stderr=subprocess.DEVNULL)
    seconds, facts = time.perf_counter() - started, json.loads(report.read_text())
    phases = {phase: round(spent, 1) for phase, spent in facts["start_seconds"].items()}
    peak = round(facts["peak_memory_bytes"] / 1e9, 2)
    print(json.dumps({"run": label, "seconds": round(seconds, 1), "peak_gb": peak, **phases}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ckpt")
    parser.add_argument("--config", default="configs/stable-diffusion/v2-inference-v.yaml")
    parser.add_argument("--size", default="512")
    parser.add_argument("--max_memory", default="4")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run("no graphs", folder, options)
    for flags in ([], ["--max_memory", options.max_memory]):
        with tempfile.TemporaryDirectory() as folder:
            for state in ("empty cache", "warm cache"):
                run(" ".join([state, *flags]), folder, options, "--use_graph", *flags)


if __name__ == "__main__":
    main()
