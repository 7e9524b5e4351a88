"""Writes a script that shows a fault with only torch and the vendor's package, and a Markdown report about it.

Both files are made from the operators and their shapes alone. Every tensor in the script has random values.
"""

import importlib.metadata
import importlib.resources
import logging
import math
import os
import platform
import string
from typing import Any

import torch
from torch import fx

from sdgraph.diagnosis.failure_report import markdown_section, relevant_variables
from sdgraph.diagnosis.redaction import redact
from sdgraph.host.disk_cache import digest
from sdgraph.host.files import write_over
from sdgraph.host.paths import cache_dir
from sdgraph.reporting.faults import DECOMPOSED, MISCOMPUTES, REPORT, SCRIPT, Fault
from sdgraph.runtime.device import Device
from sdgraph.runtime.passes.nodes import info
from sdgraph.runtime.targets import platforms, selection

from .graphs import Subgraph, is_operator, outputs_of, target_of
from .rewrites import rewritten

log = logging.getLogger("sdgraph")

_FORMAT_VERSION = 1
# For each kind of device, the variables that change what it compiles. The script sets them as this process has them.
_VARIABLES = {
    "hpu": ("PT_HPU_LAZY_MODE", "GC_KERNEL_PATH"),
    "xla": ("PJRT_DEVICE", "XLA_NO_SPECIAL_SCALARS"),
    "tt": ("TT_METAL_OPERATION_TIMEOUT_SECONDS",),
}
_EPSILONS_APART = 16  # the script's limit for an error in half precision


def write(device: Device, backend: str, fault: Fault, part: Subgraph) -> str:
    """Write both files to a folder of their own, and return its path; or "" if they can't be written."""
    name = f"{fault.operator}-{digest(device.description, backend, fault.operands, fault.partners)[:8]}"
    try:
        (folder := cache_dir() / "reproducers" / name).mkdir(parents=True, exist_ok=True)
        script = _script(device, backend, part.trace.graph)
        write_over(folder / SCRIPT, script)
        write_over(folder / REPORT, _report(device, backend, fault, script))
    except OSError as error:
        log.warning("can't write a reproducer: %s", error)
        return ""
    return str(folder)


def _script(device: Device, backend: str, graph: fx.Graph) -> str:
    graph = rewritten(graph, _decomposed_if_ours, device.torch_device)
    placeholders = [node for node in graph.nodes if node.op == "placeholder"]
    steps = [node for node in graph.nodes if node.op == "call_function"]
    names = {node: f"x{index}" for index, node in enumerate(placeholders)}
    names |= {node: f"y{index}" for index, node in enumerate(steps)}
    types = {info(node).dtype for node in graph.nodes if "info" in node.meta} & {torch.float16, torch.bfloat16}
    chosen = [name for name in _VARIABLES.get(device.kind, ()) if name in os.environ]
    settings = [f"os.environ.setdefault({name!r}, {os.environ[name]!r})\n" for name in chosen]
    return _template("script").substitute(
        variables="".join(["import os\n\n", *settings, "\n"]) if settings else "",
        parameters=", ".join(names[node] for node in placeholders),
        body="\n".join(f"    {names[node]} = {_call(node, names)}" for node in steps),
        outputs=_source(list(outputs_of(graph)), names),
        inputs="".join(f"\n    {_random_tensor(node)}," for node in placeholders),
        run=_function_that_runs(device, backend),
        limit=max([device.float32_tolerance, *(_EPSILONS_APART * torch.finfo(dtype).eps for dtype in types)]),
    )


def _decomposed_if_ours(node: fx.Node) -> str | None:
    return DECOMPOSED if target_of(node).namespace == "sdgraph" else None


def _call(node: fx.Node, names: dict[fx.Node, str]) -> str:
    if not is_operator(node):
        return f"{_source(node.args[0], names)}[{node.args[1]}]"
    keywords = [f"{name}={_source(value, names)}" for name, value in node.kwargs.items()]
    return f"torch.ops.{target_of(node)}({', '.join([*(_source(value, names) for value in node.args), *keywords])})"


def _source(value: Any, names: dict[fx.Node, str]) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(_source(item, names) for item in value)}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return names[value] if isinstance(value, fx.Node) else "DEVICE" if isinstance(value, torch.device) else repr(value)


def _random_tensor(placeholder: fx.Node) -> str:
    shape, dtype = info(placeholder)
    if not (dtype.is_floating_point or dtype.is_complex):  # integers may be indices
        return f"torch.{'ones' if dtype == torch.bool else 'zeros'}({list(shape)}, dtype={dtype})"
    terms = math.prod(shape[1:]) if "weight" in placeholder.meta else 1
    return f"torch.randn({list(shape)}){f'.div({terms} ** 0.5)' * (terms > 1)}.to({dtype})"


def _function_that_runs(device: Device, backend: str) -> str:
    """The source of the script's `run` function, which computes the graph in the way that this backend does."""
    family, _, option = backend.partition(":")
    values = {
        "device": "xla" if device.kind == "tt" else device.name,
        "kind": device.kind,
        "setup": _template(f"open_{device.kind}", "").template,
    }
    if family not in platforms.built_in_backends():
        plug_in = importlib.metadata.entry_points(group=platforms.ENTRY_POINTS)[backend]
        return _template("plug_in").substitute(values, module=plug_in.module, backend=plug_in.attr)
    if family == "iree":
        from sdgraph.runtime.targets.cpu.iree import target_flags

        return _template("iree").substitute(
            flags=target_flags(option or None), driver="hip" if option else "local-task"
        )
    if family in ("compile", "tt"):
        compiler = "tt" if family == "tt" else option if option not in ("", "max-autotune") else "inductor"
        values["setup"] += f"    import {package}\n\n" if (package := selection.module_of(backend)) else ""
        return _template("compile").substitute(values, compiler=compiler)
    names = {"cuda": "CUDAGraph", "xpu": "XPUGraph"}
    template = _template("gpu_graph" if family in names else "hpu_graph" if family == "hpu" else "direct")
    return template.substitute(values, graph=names.get(family))


def _template(name: str, default: str | None = None) -> string.Template:
    file = importlib.resources.files(__package__) / "templates" / f"{name}.txt"
    return string.Template(file.read_text("utf-8") if default is None or file.is_file() else default)


def _report(device: Device, backend: str, fault: Fault, script: str) -> str:
    versions = {
        "python": platform.python_version(),
        "system": platform.platform(),
        **selection.package_versions(backend),
    }
    notes = [
        fault.sentence,
        f"The operator works if it runs {fault.workaround}." if fault.workaround else "No workaround was found.",
        "The script has random values, so a fault that depends on the values of the model may not show in it."
        * (fault.symptom == MISCOMPUTES),
        "The script leaves out sdgraph's graph passes and kernels. If it passes, report the fault to sdgraph instead.",
    ]
    sections = {
        "Error": fault.details or fault.error,
        "Device": f"{device.description}\nbackend: {backend}",
        "Versions": "\n".join(f"{name} {version}" for name, version in versions.items()),
        "Variables": relevant_variables(),
        f"Script ({SCRIPT})": script,
    }
    title = f"# {backend} {fault.symptom} on {fault.operator}\n\nsdgraph fault report (format {_FORMAT_VERSION})\n"
    summary = markdown_section("Summary", "\n".join(filter(None, notes)))
    return title + summary + "".join(markdown_section(name, redact(body)) for name, body in sections.items() if body)
