"""Checks and times sdgraph on a GPU, offline, with random SD 1.5 and SDXL weights, within a time limit.

Each part runs in its own process, and adds a line to `--out`. One that fails or runs out of time is reported, and the
rest go on. `--device cpu --models demo` rehearses it without a GPU.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

SIZES = {"sd15": 512, "sdxl": 1024, "demo": 128}
# "eps" runs the trained eps demo model, strongly guided and under --strict. It shows errors that random weights hide.
CHECKS = ("selftest", "kernels", "eps fp16", "eps bf16")
COMPILED = "diffusers reduce-overhead"
TIMED = ("sdgraph auto", "diffusers", COMPILED)
ON_REQUEST = ("sdgraph eager", "sdgraph compile", "sdgraph compile:max-autotune")
CACHES = ("SDGRAPH_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
PROMPT, FEW, MANY = "a red circle", 10, 50


def record(options, **result):
    with open(options.out, "a", encoding="utf-8") as file:
        print(json.dumps(result), file=file)
    print(json.dumps({key: value for key, value in result.items() if key != "stages"}), flush=True)


def files_of(model, folder):
    if model == "demo":
        return ROOT / "ckpt/demo.safetensors", ROOT / "configs/demo.yaml"
    from sdgraph.bench.seeded import config_of

    return Path(folder, f"{model}.safetensors"), config_of(model)


def write_weights(options):
    from sdgraph.bench.seeded import write_seeded

    if options.model != "demo":
        write_seeded(options.model, files_of(options.model, options.folder)[0])


def time_part(options):
    import torch
    from stock_pipeline import StockPipeline

    import sdgraph

    library, _, mode = options.child.partition(" ")
    files, size, report = files_of(options.model, options.folder), SIZES[options.model], dict
    if library == "sdgraph":
        pipe = sdgraph.load(*files, device=options.device, backend=mode)
        settings, report = {"sampler": "ddim", "scale": 7.5, "height": size, "width": size}, pipe.runner.report
        draw = lambda steps: pipe(PROMPT, steps=steps, **settings)  # noqa: E731
    else:
        stock = StockPipeline(*files, options.device, torch.float32 if options.device == "cpu" else torch.float16)
        if mode:
            unet = stock.pipe.unet.to(memory_format=torch.channels_last)
            stock.pipe.unet = torch.compile(unet, mode=mode, fullgraph=True)
        draw = lambda steps: stock(PROMPT, steps, 7.5, size)  # noqa: E731

    def seconds(steps):
        started = time.perf_counter()
        draw(steps)
        return time.perf_counter() - started

    first = seconds(FEW)
    few, many = (min(seconds(steps) for _ in range(2)) for steps in (FEW, MANY))
    facts = {key: value for key, value in report().items() if key in ("stages", "fallbacks", "start_seconds")}
    speed = {"steps_per_second": (MANY - FEW) / (many - few), "picture_seconds": many, "first_picture_seconds": first}
    record(options, model=options.model, part=options.child, **speed, **facts)
    sys.exit(bool(facts.get("fallbacks")))


def check_eps(options):
    import sdgraph

    precision = options.child.split()[1]
    pipe = sdgraph.load(ROOT / "ckpt/demo-eps.safetensors", device=options.device, precision=precision, strict=True)
    pipe(PROMPT, steps=2, scale=30, sampler="euler")
    errors = {stage["stage"]: stage["error_against_eager"] for stage in pipe.runner.report()["stages"]}
    record(options, part=options.child, error_against_eager=errors)


def command_of(part, model, options):
    if part == "selftest":
        return ["-m", "sdgraph", "selftest", "--device", options.device]
    if part == "kernels":
        return ["-m", "pytest", "-q", "tests/runtime/targets/test_triton_kernels.py", "-k", "not ahead_of_time"]
    given = {"child": part, "model": model, "device": options.device, "folder": options.folder, "out": options.out}
    return [__file__, *(f"--{name}={value}" for name, value in given.items())]


def run(part, model, options, deadline):
    """Each part starts with empty caches."""
    caches = {name: tempfile.mkdtemp(dir=options.folder) for name in CACHES}
    started, status = time.monotonic(), "out of time"
    if started < deadline:
        child = psutil.Popen([sys.executable, *command_of(part, model, options)], cwd=ROOT, env=os.environ | caches)
        try:
            status = child.wait(deadline - started)
        except psutil.TimeoutExpired:
            for process in (*child.children(recursive=True), child):  # Inductor has workers
                process.kill()
    if status or part in ("selftest", "kernels"):
        record(options, model=model, part=part, status=status, seconds=round(time.monotonic() - started))
    return not status


def run_all(options):
    started = time.monotonic()
    deadline, checks_end = started + options.seconds, started + options.seconds / 3
    with ThreadPoolExecutor(max(os.cpu_count() // 2, 1)) as pool:  # these may run in parallel: none is timed
        jobs = [pool.submit(run, "weights", model, options, deadline) for model in options.models]
        jobs += [pool.submit(run, part, None, options, checks_end) for part in options.parts if part in CHECKS]
    passed = [job.result() for job in jobs]
    timed = [(part, model) for model in options.models for part in options.parts if part not in CHECKS]
    for part, model in sorted(timed, key=lambda pair: pair[0] == COMPILED):  # Inductor gets the remaining time
        passed.append(run(part, model, options, deadline))
    return all(passed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=570)
    parser.add_argument("--out", type=os.path.abspath, default="gpu-results.jsonl")
    parser.add_argument("--models", nargs="+", choices=SIZES, default=["sd15", "sdxl"])
    parser.add_argument("--demo", dest="models", action="store_const", const=["demo"], help="the same as --models demo")
    parser.add_argument("--parts", nargs="+", choices=CHECKS + TIMED + ON_REQUEST, default=CHECKS + TIMED)
    for name in ("--child", "--model", "--folder"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return {"weights": write_weights, "eps": check_eps}.get(options.child.split()[0], time_part)(options)
    with tempfile.TemporaryDirectory() as options.folder:
        sys.exit(not run_all(options))


if __name__ == "__main__":
    main()
