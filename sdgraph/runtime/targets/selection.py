"""From `--device` and `--backend` to a Device, its fallback chain and its backends."""

import difflib
import importlib
import importlib.metadata
import logging

import torch

from sdgraph._errors import InputError
from sdgraph.diagnosis.versions import VENDORS, library_versions
from sdgraph.runtime.device import Device
from sdgraph.runtime.policy import AUTOTUNE
from sdgraph.runtime.specialization import Backend

from .platforms import AUTOMATIC, ENTRY_POINTS, GENERAL_BACKENDS, PLATFORMS, built_in_backends, load, parse_device

log = logging.getLogger("sdgraph")

_PACKAGES = {name: needs for platform in PLATFORMS.values() for name, needs in platform.backend_packages.items()}
_COMPILERS = ("torch", "triton", "torch-xla", *VENDORS, "iree-turbine", "iree-base-compiler", "iree-base-runtime")


def open_device(name: str) -> Device:
    """Raises InputError if the device isn't there."""
    kind, index = parse_device(name)
    if kind != "auto":
        return load(PLATFORMS[kind].device)(index)
    *accelerators, last = AUTOMATIC
    for platform in accelerators:
        if platform.package and platform.is_likely():  # only opening such a device shows whether it works
            try:
                return load(platform.device)(index)
            except InputError as error:
                log.warning("not using %s: %s", type(platform).__name__.removesuffix("Platform"), error)
        elif not platform.package and load(platform.device).is_present():
            return load(platform.device)(index)
    return load(last.device)(index)


def fallback_chain(device: Device, backend: str) -> list[str]:
    """The backends to try for this value of `--backend`. Raises InputError if the device can't use it."""
    family = backend.partition(":")[0]
    is_another_devices = family in built_in_backends() and family not in _factories(device)
    is_in_chain = backend in ("auto", "eager", *device.backends)
    if not is_in_chain and (is_another_devices or device.placement.weights_on_host):
        raise InputError(f"backend {backend} doesn't run on device {device.name}; change --backend or --device")
    return device.fallback_chain(backend)


def check_installed(name: str, device: Device) -> None:
    """Refuse a backend whose package is missing. That is a mistake to correct, not a fault to fall back from."""
    family, _, option = name.partition(":")
    if needs := _PACKAGES.get(name) or _PACKAGES.get(family):
        try:
            importlib.import_module(needs[0])
        except ImportError as error:
            raise InputError(f"backend {name} can't be loaded ({error}). Run: pip install {needs[1]}") from error
        getattr(load(_factories(device)[family]), "check_settings", lambda: None)()
    known = [*torch.compiler.list_backends(exclude_tags=()), AUTOTUNE] if family == "compile" and option else None
    if known and option not in known:
        packaged = (name.partition(":")[2] for name in _PACKAGES if name.startswith("compile:"))
        usual = sorted({*torch.compiler.list_backends(), *packaged, AUTOTUNE})
        close = difflib.get_close_matches(option, known)
        raise InputError(f"torch.compile has no backend {option!r}; try {', '.join(close or usual)}")


def module_of(backend: str) -> str | None:
    """The module that a built-in backend imports from another package, if it needs one."""
    needs = _PACKAGES.get(backend) or _PACKAGES.get(backend.partition(":")[0])
    return needs[0] if needs else None


def package_versions(backend: str) -> dict[str, str]:
    """The versions of the packages that decide how a backend compiles."""
    family, _, option = backend.partition(":")
    names = [*_COMPILERS, *([option, f"torch-{option}"] if family == "compile" and option else [])]
    if family not in built_in_backends():
        names += [
            one.dist.name for one in importlib.metadata.entry_points(group=ENTRY_POINTS, name=backend) if one.dist
        ]
    return library_versions(names)


def make_backend(name: str, device: Device) -> Backend:
    family, _, option = name.partition(":")
    factories = _factories(device)
    if family not in factories:
        return importlib.metadata.entry_points(group=ENTRY_POINTS)[name].load()(device)
    return load(factories.get(name, factories[family]))(device, *([option] if option else []))


def _factories(device: Device) -> dict[str, str]:
    return GENERAL_BACKENDS | dict(PLATFORMS[device.kind].backends)
