"""Which libraries are installed and whether they fit each other, without importing them."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

REQUIRED = ("torch", "diffusers", "transformers", "open-clip-torch", "huggingface-hub", "safetensors", "numpy")
_OPTIONAL = ("sdgraph", "torchvision", "tokenizers", "accelerate", "peft", "triton", "xformers", "torch-xla")
VENDORS = ("habana-torch-plugin", "intel-extension-for-pytorch", "pjrt-plugin-tt")


def library_versions(names: Iterable[str] = (*REQUIRED, *_OPTIONAL, *VENDORS)) -> dict[str, str]:
    found = {}
    for name in names:
        try:
            found[name] = metadata.version(name) or "unknown"
        except (metadata.PackageNotFoundError, KeyError):  # KeyError: what an interrupted install leaves
            continue
    return found


def release_of(version: str) -> str:
    """Return "2.6" for "2.6.0+cpu"."""
    return ".".join(version.split(".")[:2])


def conflicts(versions: dict[str, str]) -> list[str]:
    """Describe each requirement that one of these libraries has of another and that is not met."""
    found = [
        f"{name} {version} needs {needed}{requirement.specifier}, but {versions[needed]} is installed"
        for name, version in versions.items()
        for requirement in _requirements(name)
        if (needed := canonicalize_name(requirement.name)) in versions and not _meets(versions[needed], requirement)
    ]
    # torch_xla declares no dependency on torch, yet works only with its own release. Tenstorrent builds its own.
    is_upstream = {"torch", "torch-xla"} <= versions.keys() and "pjrt-plugin-tt" not in versions
    if is_upstream and release_of(versions["torch"]) != release_of(versions["torch-xla"]):
        found.append(f"torch-xla {versions['torch-xla']} was not built for torch {versions['torch']}")
    return found


def torch_flavour() -> str | None:
    """Return "cuda", "rocm", "xpu" or "cpu"; None if torch is missing or does not say."""
    # A wheel from PyPI has no "+cu130" in its metadata, but torch/version.py always tells.
    try:
        spec = importlib.util.find_spec("torch")
        if spec is None or spec.origin is None:
            return None
        source = Path(spec.origin).with_name("version.py").read_text(errors="replace")
    except (ImportError, OSError, ValueError):
        return None
    for variable, flavour in (("hip", "rocm"), ("cuda", "cuda"), ("xpu", "xpu")):
        if re.search(rf"^{variable}\b[^=\n]*= *['\"]\d", source, re.MULTILINE):
            return flavour
    return "xpu" if "+xpu" in source else "cpu"


def _requirements(name: str) -> list[Requirement]:
    found = []
    for line in metadata.requires(name) or ():
        if re.search(r"\bextra\s*==", line):  # Hundreds of these, and parsing is slow.
            continue
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            continue
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            found.append(requirement)
    return found


def _meets(version: str, requirement: Requirement) -> bool:
    try:
        # Vendors number their builds as pre-releases: 2.6.0a0+git counts as 2.6.0.
        return any(
            requirement.specifier.contains(v, prereleases=True) for v in (version, Version(version).base_version)
        )
    except InvalidVersion:
        return True
