"""The `iree` backend compiles graphs ahead of time. Weights are arguments, so one binary serves every fine-tune."""

import importlib.metadata
import json
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from iree import runtime
from torch import Tensor

from sdgraph._errors import InputError
from sdgraph.host.disk_cache import DiskCache, digest
from sdgraph.runtime.device import Device
from sdgraph.runtime.passes.quantized import unpack_in_graph
from sdgraph.runtime.program import BoundGraph, Program, copy_with_strides
from sdgraph.runtime.signature import Tensors, describe_shapes
from sdgraph.runtime.specialization import Specialization

log = logging.getLogger("sdgraph")

_TUNING_SPEC = "SDGRAPH_IREE_TUNING_SPEC"


def target_flags(chip: str | None) -> list[str]:
    if chip is None:
        local = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
        return [*local, "--iree-llvmcpu-target-cpu=host"]
    return ["--iree-hal-target-device=hip", f"--iree-rocm-target={chip}"]


def tuning_setting() -> tuple[str, str]:
    """The chip and the file that the variable names; both empty if it is unset."""
    chip, _, file = os.environ.get(_TUNING_SPEC, "").partition("=")
    if (chip or file) and not (chip and os.path.isfile(file)):
        raise InputError(f"{_TUNING_SPEC} must be a chip and an existing file, such as gfx942=spec.mlir")
    return chip, file


def _tuning_spec(chip: str | None) -> Path | None:
    """A spec's tile sizes are slow, or don't compile, on any chip but its own."""
    tuned_for, file = tuning_setting()
    if file and tuned_for != chip:
        log.warning("the IREE tuning spec is for %s, so it isn't used on %s", tuned_for, chip or "the CPU")
    return Path(file) if tuned_for == chip else None


class IreeProgram(Program):
    follows_weights = True

    def __init__(self, bound: BoundGraph, binary: bytes, driver: str) -> None:
        self._bound, config = bound, runtime.Config(driver)
        self._device = config.device
        module = runtime.VmModule.copy_buffer(config.vm_instance, binary)
        self._main = runtime.load_vm_module(module, config).main
        self._invariants: list[tuple[Tensor, Any]] = []  # each loop-invariant value, and its uploaded copy
        self._constants = [self._upload(constant) for constant in bound.constants]
        self.facts = {**bound.graph.facts, "binary_bytes": len(binary)}

    def __call__(self, inputs: Tensors) -> Tensors:
        arguments, count = self._bound.arguments(inputs), self._bound.invariant_count
        if [id(old) for old, _ in self._invariants] != list(map(id, arguments[:count])):
            self._invariants = [(value, self._upload(value)) for value in arguments[:count]]
        invariants = [array for _, array in self._invariants]
        results = self._main(*self._constants, *invariants, *map(self._upload, arguments[count:]))
        outputs = [torch.tensor(array.to_host()) for array in (results if isinstance(results, tuple) else [results])]
        return list(map(copy_with_strides, outputs, self._bound.graph.output_strides))

    def refresh(self) -> None:
        self._bound.refresh()
        self._constants.clear()  # first, so that the device never holds both
        self._constants += map(self._upload, self._bound.constants)

    def _upload(self, tensor: Tensor) -> Any:
        return runtime.asdevicearray(self._device, tensor.detach().contiguous().numpy())


class IreeBackend:
    check_settings = staticmethod(tuning_setting)

    def __init__(self, device: Device, chip: str | None = None) -> None:
        self.name = f"iree:{chip}" if chip else "iree"
        self._device, self._chip, self._spec = device, chip, _tuning_spec(chip)

    def build(self, specialization: Specialization, example: Tensors) -> Program:
        bound = specialization.lower(example, [unpack_in_graph])
        arguments = [*bound.constants, *bound.arguments(example)]
        if any(argument.dtype == torch.bfloat16 for argument in arguments):
            raise RuntimeError("the IREE backend has not implemented bfloat16; use --precision fp16 or fp32")
        key = digest(
            bound.graph.fingerprint,
            [(tuple(argument.shape), argument.dtype) for argument in arguments],
            torch.is_autocast_enabled("cpu"),
            self._chip or self._device.description,
            self._spec and self._spec.read_bytes(),
            [importlib.metadata.version(f"iree-{part}") for part in ("turbine", "base-compiler", "base-runtime")],
        )
        entry = specialization.cache.read("iree", key)
        if entry is None:
            entry = self._compile(bound, arguments, specialization.cache)
            label = f"{specialization.module.name} {describe_shapes(example)} on {self.name}"
            specialization.cache.write("iree", key, entry, label)
        dispatches, _, binary = entry.partition(b"\n")
        program = IreeProgram(bound, binary, "hip" if self._chip else "local-task")
        program.fingerprint, program.facts["dispatches"] = key, int(dispatches)
        return program

    def _compile(self, bound: BoundGraph, arguments: Tensors, cache: DiskCache) -> bytes:
        """Return a line with the dispatch count, then the binary."""
        from iree import compiler
        from iree.turbine import aot

        # The uploads are contiguous, so the examples must be. Their values don't matter.
        example = tuple(torch.empty(argument.shape, dtype=argument.dtype) for argument in arguments)
        with cache.scratch_folder() as scratch:
            source, statistics = Path(scratch, "stage.mlirbc"), Path(scratch, "statistics.json")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                aot.export(bound.main, args=example, strict_export=False).save_mlir(source)
            flags = [
                *target_flags(self._chip),
                "--iree-scheduling-dump-statistics-format=json",
                f"--iree-scheduling-dump-statistics-file={statistics}",
                *([f"--iree-codegen-tuning-spec-path={self._spec}"] if self._spec else []),
            ]
            # The compiler runs as a child process, so its crash is only an exception here.
            binary = compiler.compile_file(str(source), input_type="torch", extra_args=flags)
            dispatches = json.loads(statistics.read_text())["stream-aggregate"]["execution"]["dispatch-count"]
        return b"%d\n" % dispatches + binary
