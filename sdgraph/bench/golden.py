"""Golden files: saved benchmark results that later runs are compared with.

Times may exceed the saved ones by a tolerance. Operator counts and artifact sizes may not grow at all.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from sdgraph._errors import InputError
from sdgraph.host.files import write_over

FORMAT = 1
_CAPS = ("operators", "artifact_bytes")

Results = list[dict[str, Any]]


def _key(result: dict[str, Any]) -> str:
    return " | ".join(result[part] for part in ("device", "model", "shape", "dtype", "backend"))


def read(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != FORMAT:
            raise InputError(f"{path} has format {data['format']}; upgrade sdgraph to read it")
        for stages in data["entries"].values():
            for stage in stages.values():
                float(stage["seconds"]), [int(stage[cap] or 0) for cap in _CAPS]
    except (OSError, LookupError, TypeError, AttributeError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"can't read the golden file {path} ({error}); make one with --save-golden") from error
    return dict(data["entries"])


def save(path: Path, results: Results) -> None:
    """Add the results to the file. Its entries for other devices and shapes are kept."""
    entries = read(path) if path.exists() else {}
    for result in results:
        kept = ("backend", "seconds", *_CAPS)
        entries[_key(result)] = {name: {key: stage[key] for key in kept} for name, stage in result["stages"].items()}
    write_over(path, json.dumps({"format": FORMAT, "entries": entries}, indent=1, sort_keys=True) + "\n")


def regressions(entries: dict[str, Any], results: Results, tolerance: float) -> list[str]:
    found = []
    for result in results:
        key = _key(result)
        if key not in entries:  # older golden files record only the tensors' dtype, such as float32 for "mixed int16"
            key = _key(result | {"dtype": result["dtype"].split()[0].replace("mixed", "float32")})
        if key not in entries:
            raise InputError(f"the golden file has no entry for {_key(result)}; add one with --save-golden")
        for name, golden in entries[key].items():
            stage, where = result["stages"].get(name), f"{result['backend']} {name}"
            if stage is None or stage["backend"] != golden.get("backend", stage["backend"]):
                found.append(f"{where}: it no longer runs on {golden.get('backend')}")
                continue
            if stage["seconds"] > golden["seconds"] * tolerance:
                found.append(f"{where}: {stage['seconds']:.4g} s, against {golden['seconds']:.4g} s x {tolerance:g}")
            found += [
                f"{where}: {cap} {stage[cap]}, over {golden[cap]}"
                for cap in _CAPS
                if (stage[cap] or 0) > (golden[cap] or 0)
            ]
    return found
