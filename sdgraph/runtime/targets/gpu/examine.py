"""`sdgraph doctor`'s look at a GPU: whether torch finds it, and has kernels for it."""

import re
import warnings
from collections.abc import Sequence

from sdgraph.diagnosis import hardware
from sdgraph.diagnosis.finding import Finding, problem

_VENDORS_OF_DEVICE = {"cuda": {"nvidia", "amd"}, "xpu": {"intel"}}


def examine_card(step: str, device: str, required: bool) -> Finding | None:
    """Check a cuda, xpu or mps device. One that is neither present nor asked for gives no finding."""
    import torch

    kind, _, number = device.partition(":")
    api = getattr(torch, kind)
    with warnings.catch_warnings(record=True) as caught:  # torch gives the driver's complaint only as a warning.
        warnings.simplefilter("always")
        available = torch.backends.mps.is_available() if kind == "mps" else api.is_available()
    if not available:
        if not required and not hardware.vendors() & _VENDORS_OF_DEVICE.get(kind, set()):
            return None
        detail = "; ".join([f"torch {torch.__version__} finds no {kind} device", *(str(w.message) for w in caught)])
        return problem(step, "fail" if required else "warn", detail, "wrong_wheel_or_driver")
    if kind == "mps":
        return Finding(step, "ok", "available")
    properties = api.get_device_properties(int(number or 0))
    detail = f"{properties.name}, {properties.total_memory / 2**30:.0f} GB"
    if kind == "cuda":
        card = (
            properties.gcnArchName.partition(":")[0]
            if torch.version.hip
            else f"sm_{properties.major}{properties.minor}"
        )
        built = torch.cuda.get_arch_list()
        detail += f", {card}; torch has kernels for {' '.join(built)}"
        if built and not covers(built, card):
            return problem(step, "fail", detail, "gpu_arch_mismatch")
    return Finding(step, "ok", detail)


def covers(built: Sequence[str], card: str) -> bool:
    """Say whether a torch built for these architectures has code that the card can run."""
    if card.startswith("gfx"):
        # A generic target, such as gfx11-generic or gfx10-3-generic, serves its whole family.
        families = tuple(name.removesuffix("generic").replace("-", "") for name in built if name.endswith("generic"))
        return card in {name.partition(":")[0] for name in built} or card.startswith(families)
    capability = int(card.removeprefix("sm_"))
    for match in filter(None, (re.fullmatch(r"(sm|compute)_(\d+)([a-z]?)", name) for name in built)):
        target = int(match[2])
        # Machine code runs on later cards of its major version, PTX on all later ones, an "a" target only on its own.
        portable = match[1] == "compute" and not match[3]
        same_family = target // 10 == capability // 10 and match[3] != "a"
        if target == capability or (target < capability and (portable or same_family)):
            return True
    return False
