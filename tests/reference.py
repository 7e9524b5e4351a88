"""What the original Stable Diffusion code computed for four small seeded models; see data/reference/README.md."""

import functools
import json
from pathlib import Path

import numpy as np
from PIL import Image

FOLDER = Path(__file__).parent / "data" / "reference"
MODELS = ("sd1", "sd2-eps", "sd2-v", "sdxl")


@functools.cache
def facts(name):
    return json.loads((FOLDER / name / "cases.json").read_text(encoding="utf-8"))


def case(name, case_name):
    return next(case for case in facts(name)["cases"] if case["name"] == case_name)


def config(name):
    return FOLDER / name / "model.yaml"


@functools.cache
def expected(name):
    from safetensors.torch import load_file

    return load_file(FOLDER / name / "expected.safetensors")


def state_dict(name, half=False):
    from tests import seeded_weights

    return seeded_weights.state_dict(FOLDER / name / "manifest.tsv", facts(name)["weight_seed"], half)


def write_checkpoint(name, folder):
    from safetensors.torch import save_file

    path = folder / f"{name}.safetensors"
    if not path.exists():
        save_file(state_dict(name), path)
    return path


def options(name, case):
    """A case as keyword arguments of a pipeline call."""
    sampler = case["sampler"].removeprefix("k_").removeprefix("sdxl_").removesuffix("_img2img")
    found = {
        "prompt": case["prompt"],
        "sampler": sampler.removesuffix("_karras"),
        "karras": sampler.endswith("_karras"),
        "height": case["H"],
        "width": case["W"],
        "seed_mode": "stream",
        "prompt_syntax": "plain",
    }
    shared = ("steps", "scale", "seed", "n_samples", "strength", "original_size", "crop_top_left", "target_size")
    found |= {key: case[key] for key in shared if key in case}
    if "init_image" in case:
        found["init_image"] = FOLDER / name / case["init_image"]
    return found


def error(actual, wanted):
    """The largest difference over the expected tensor's RMS."""
    return float((actual.cpu() - wanted).abs().max() / wanted.square().mean().sqrt())


def levels_apart(left, right):
    return np.abs(np.asarray(left).astype(int) - np.asarray(right).astype(int))


def assert_same_pictures(actual, wanted, mean=0.05, most=1):
    assert len(actual) == len(wanted) > 0
    for left, right in zip(actual, wanted, strict=True):
        difference = levels_apart(left, right)
        assert difference.mean() <= mean and difference.max() <= most, (difference.mean(), difference.max())


def pictures(name, case):
    return [Image.open(FOLDER / name / file) for file in case["images"]]


def assert_ran_on(report, backend):
    """Every stage was captured on this backend, and none fell back."""
    assert report["fallbacks"] == []
    assert {stage["backend"] for stage in report["stages"]} == {backend}
    assert all(stage["captures"] >= 1 and stage["eager_calls"] == 0 for stage in report["stages"])
