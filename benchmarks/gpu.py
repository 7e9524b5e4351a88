"""Checks and times sdgraph on a GPU, offline, on seeded SD 1.5 weights at 512 px, within a time limit.

Each part runs in its own process; one that fails or runs out of time is reported, and the rest go on.
`--device cpu --demo` rehearses it without a GPU.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

# Cheap parts first; the two that wait for Inductor share what is left.
PARTS = ("diffusers", "sdgraph eager", "sdgraph auto", "sdgraph compile", "diffusers reduce-overhead")
# A trained eps model in each half type, strongly guided and under --strict: seeded weights hide what it shows.
EPS_PARTS = ("eps fp16", "eps bf16")
PROMPT, FEW, MANY = "a red circle", 10, 50


def time_part(options):
    import numpy as np
    import torch
    from stock_pipeline import StockPipeline

    import sdgraph

    library, _, mode = options.child.partition(" ")
    size, report = 128 if options.demo else 512, None
    if library == "sdgraph":
        pipe = sdgraph.load(options.ckpt, options.config, device=options.device, backend=mode)
        draw, report = lambda steps: pipe(PROMPT, steps=steps, scale=7.5, height=size, width=size), pipe.runner.report
    else:
        dtype = torch.float32 if options.device == "cpu" else torch.float16
        stock = StockPipeline(options.ckpt, options.config, options.device, dtype)
        if mode:
            unet = stock.pipe.unet.to(memory_format=torch.channels_last)
            stock.pipe.unet = torch.compile(unet, mode=mode, fullgraph=True)
        draw = lambda steps: stock(PROMPT, steps, 7.5, size)  # noqa: E731

    def seconds(steps):
        started = time.perf_counter()
        draw(steps)
        return time.perf_counter() - started

    result = {"part": options.child, "first_picture_seconds": seconds(FEW)}
    few, many = (min(seconds(steps) for _ in range(3)) for steps in (FEW, MANY))
    result |= {"steps_per_second": (MANY - FEW) / (many - few), "picture_seconds": many}
    if report:
        levels, eager = np.asarray(draw(FEW)[0], float), Path(options.folder, "eager.npy")
        if mode == "eager":
            np.save(eager, levels)
        result |= {"mean_levels_from_eager": np.abs(levels - np.load(eager)).mean(), "fallbacks": report()["fallbacks"]}
    print(json.dumps(result), flush=True)
    sys.exit(bool(result.get("fallbacks")))


def check_eps(options):
    import sdgraph

    precision = options.child.split()[1]
    pipe = sdgraph.load(ROOT / "ckpt/demo-eps.safetensors", device=options.device, precision=precision, strict=True)
    pipe(PROMPT, steps=2, scale=30, sampler="euler")
    errors = {stage["stage"]: stage["error_against_eager"] for stage in pipe.runner.report()["stages"]}
    print(json.dumps({"part": options.child, "error_against_eager": errors}), flush=True)


def run(name, command, seconds):
    try:
        status = subprocess.run([sys.executable, *map(str, command)], cwd=ROOT, timeout=max(seconds, 1)).returncode
    except subprocess.TimeoutExpired:
        status = "out of time"
    if status:
        print(json.dumps({"part": name, "failed": status}), flush=True)
    return not status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=570)
    parser.add_argument("--demo", action="store_true", help="use the demo model")
    parser.add_argument("--parts", nargs="+", default=["selftest", *EPS_PARTS, *PARTS])
    for name in ("--child", "--ckpt", "--config", "--folder"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return check_eps(options) if options.child in EPS_PARTS else time_part(options)
    deadline, passed = time.monotonic() + options.seconds, []
    with tempfile.TemporaryDirectory() as folder:
        ckpt, config = ROOT / "ckpt/demo.safetensors", ROOT / "configs/demo.yaml"
        if not options.demo:
            from sdgraph.bench.comparison import build_seeded

            ckpt = Path(folder, "sd15.safetensors")
            config = build_seeded("sd15", ckpt)
        shared = ["--device", options.device, "--ckpt", ckpt, "--config", config, "--folder", folder]
        for part in options.parts:
            command = [__file__, "--child", part, *shared, *["--demo"] * options.demo]
            if part == "selftest":
                command = ["-m", "sdgraph", "selftest", "--device", options.device]
            share = 1 if part == options.parts[-1] else 0.55
            passed.append(run(part, command, (deadline - time.monotonic()) * share))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
