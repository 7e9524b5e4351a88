"""How well bisection does on faults that a seed chooses, with the tests' plug-in backend (tests/doubles/vendor).

    python benchmarks/bisection.py pictures [--faults 100]   the demo model: the operator found, and the picture
    python benchmarks/bisection.py trials [--faults 20]      SD 1.5's full-size UNet: the number of trials

Half of the faults are on every call of an operator, and half only on calls with one shape.
"""

import argparse
import collections
import json
import logging
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import sdgraph
from sdgraph.bench import seeded
from sdgraph.formats.config import read_config
from sdgraph.host.disk_cache import DiskCache
from sdgraph.models.networks import build_unet
from sdgraph.runtime.bisection.trials import Trials
from sdgraph.workers import bisection

sys.path.append(str(Path(__file__).parents[1] / "tests" / "doubles" / "vendor"))
import faulty_compiler

SYMPTOMS = ["refuse"] * 7 + ["miscompute"] * 7 + ["late"] * 3 + ["crash"] * 2 + ["hang"]  # the last two take minutes


def set_fault(seed, calls, symptoms):
    """Choose the operator first, so that rare operators are chosen as often as common ones."""
    choose = random.Random(seed).choice
    operator = choose(sorted({name for name, _ in calls}))
    shape = choose(sorted(shape for name, shape in calls if name == operator))
    fault = {"symptom": symptoms[seed % len(symptoms)], "operator": operator, **choose([{}, {"shape": shape}])}
    os.environ[faulty_compiler.VARIABLE] = json.dumps([fault])
    for entry in DiskCache().entries():
        if entry.kind in ("faults", "verdict"):
            entry.path.unlink()
    return fault


def outcome(fault, report):
    is_found = {fallback.get("operator") for fallback in report["fallbacks"]} == {fault["operator"]}
    share = min(stage["captured_share"] * (stage["backend"] == "faulty") for stage in report["stages"])
    return {"found": is_found, "fallbacks": len(report["fallbacks"]), "share": share}


def pictures(seeds):
    def draw(**options):
        with sdgraph.load(device="cpu", precision="fp32", **options) as pipe:
            picture = np.asarray(pipe("a red circle", steps=4, seed=1)[0]).astype(int)
            return picture, pipe.runner.report()

    wanted, _ = draw(use_graph=False)
    draw(backend="faulty")
    calls, bisection._TRIAL_SECONDS, bisection._TRIAL_SECONDS_PER_OPERATOR = set(faulty_compiler.calls), 3.0, 0.01
    for seed in seeds:
        fault = set_fault(seed, calls, SYMPTOMS)
        picture, report = draw(backend="faulty", supervised=fault["symptom"] in ("crash", "hang"), capture_timeout=25)
        yield fault | outcome(fault, report) | {"levels": int(abs(picture - wanted).max())}


@torch.no_grad()
def trials(seeds):
    """The latent is small, which changes the shapes in the graph but not its operators."""
    unet = build_unet(read_config(seeded.config_of("sd15")).unet).eval()
    inputs = torch.randn(1, 4, 16, 16), torch.tensor([500]), torch.randn(1, 77, 768)
    wanted, sizes, counted = unet(*inputs).sample, [], Trials._counted
    Trials._counted = lambda self, size, run: sizes.append(size) or counted(self, size, run)

    def run():
        runner = sdgraph.GraphRunner("cpu", "faulty")
        return float((runner.wrap(unet)(*inputs).sample - wanted).norm() / wanted.norm()), runner.report()

    run()
    print(f"{len(faulty_compiler.builds[-1])} operators", flush=True)
    calls = set(faulty_compiler.calls)
    for seed in seeds:
        sizes.clear()
        fault = set_fault(seed, calls, ["refuse", "miscompute"])
        error, report = run()
        yield fault | outcome(fault, report) | {"trials": len(sizes), "error": error}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=("pictures", "trials"))
    parser.add_argument("--faults", type=int)
    parser.add_argument("--first_seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("sdgraph").setLevel(logging.ERROR)
    os.environ["SDGRAPH_CACHE_DIR"] = cache = tempfile.mkdtemp()
    measure, count = (pictures, options.faults or 100) if options.mode == "pictures" else (trials, options.faults or 20)
    totals = collections.Counter()
    try:
        for row in measure(range(options.first_seed, options.first_seed + count)):
            print(json.dumps(row), flush=True)
            totals.update({"found": row["found"], "90% on the backend": row["share"] >= 0.9})
    finally:
        shutil.rmtree(cache)
    print(f"of {count} faults: {dict(totals)}")


if __name__ == "__main__":
    main()
