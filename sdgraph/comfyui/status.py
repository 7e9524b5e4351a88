"""The text that a node shows after a run: what was captured, and each fallback with its cause and its fix."""

import logging
from typing import Any

import server

import sdgraph

log = logging.getLogger("sdgraph")


class Status:
    def __init__(self, runner: sdgraph.GraphRunner) -> None:
        self._runner, self._logged = runner, ""
        self._calls: dict[str, int] = {}  # by input shape, as they were when the text was last shown

    def show(self, node_id: str | None) -> None:
        report = self._runner.report()
        calls = {row["shape"]: row["captures"] + row["replays"] + row["eager_calls"] for row in report["stages"]}
        used = [row for row in report["stages"] if calls[row["shape"]] != self._calls.get(row["shape"], 0)]
        lines = [*map(_describe_stage, used)] or ["Not accelerated: another node has replaced or compiled the model"]
        if report["packed_bytes"]:
            lines.append(f"Prepacked weights: {report['packed_bytes'] / 1e6:,.0f} MB")
        text = "\n".join([*lines, *dict.fromkeys(map(_describe_fallback, report["fallbacks"]))])
        show(text, node_id, logging.DEBUG if text == self._logged else logging.INFO)
        self._calls, self._logged = calls, text


def show(text: str, node_id: str | None, level: int) -> None:
    log.log(level, "sdgraph: %s", text)
    if node_id is not None and (instance := getattr(server.PromptServer, "instance", None)):
        instance.send_progress_text(text, node_id)


def _describe_stage(row: dict[str, Any]) -> str:
    name = f"{row['stage']} [{row['shape']}]" if row["shape"] else row["stage"]
    captured = [block for block in row["blocks"] if block["backend"] not in ("eager", "cpu")]
    if not captured:
        return f"{name}: nothing is captured yet"
    blocks = ", ".join(f"{block['count']} {block['class']}" for block in captured)
    return f"{name}: {row['captured_share']:.0%} captured on {row['backend']} in {row['arithmetic']} ({blocks})"


def _describe_fallback(entry: dict[str, str]) -> str:
    move = f"{entry['shape'] or entry['stage']} fell back from {entry['from']} to {entry['to']}"
    return f"{move}: {entry['error']}\n  Cause: {entry['cause']}\n  Fix: {entry['fix']}"
