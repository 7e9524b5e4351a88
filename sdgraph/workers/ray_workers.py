"""Workers as Ray actors. Ray hands out the cards and replaces a lost actor; each actor supervises one worker."""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from sdgraph._errors import InputError, SdgraphError
from sdgraph.api.options import ModelInfo, ModelOptions
from sdgraph.api.request import Request
from sdgraph.host.logs import log_to_stderr
from sdgraph.reporting.events import Progress
from sdgraph.reporting.report import summarise
from sdgraph.runtime.policy import HOST
from sdgraph.runtime.targets.platforms import AUTOMATIC, PLATFORMS, parse_device

from .placement import on_device
from .ray_cluster import connect
from .supervision import Supervision
from .supervisor import MOST_RESTARTS, SupervisedWorker

RESOURCES = {kind: platform.ray_resource for kind, platform in PLATFORMS.items() if platform.ray_resource}

Needs = dict[str, Any]  # keywords of Ray's `options`


def plan(names: list[str] | None, device: str, nodes: list[dict[str, float]]) -> list[tuple[str, Needs]]:
    """Return each actor's kind of device and its Ray resources.

    Without `names`, there is an actor for every card in the cluster, or for every node if it has no cards.
    """
    totals = Counter[str]()
    for node in nodes:
        totals.update({resource: int(amount) for resource, amount in node.items()})
    cores = [node["CPU"] for node in nodes if node.get("CPU")]
    kinds = [parse_device(name)[0] for name in names or [device]]
    if kinds == ["auto"]:
        by_preference = [platform.kind for platform in (*AUTOMATIC, *PLATFORMS.values()) if platform.is_accelerator]
        kinds = [next((kind for kind in by_preference if totals[RESOURCES.get(kind, "")]), HOST)]
    if unknown := set(kinds) - set(RESOURCES):
        raise InputError(f"Ray has no resource for {min(unknown)} devices; use --devices without --ray")
    if names is None:
        kinds *= max(len(cores) if RESOURCES[kinds[0]] == "CPU" else totals[RESOURCES[kinds[0]]], 1)
    wanted = Counter(RESOURCES[kind] for kind in kinds)
    for resource, count in wanted.items():
        if totals[resource] < (1 if resource == "CPU" else count):
            raise InputError(f"the run needs {count} of Ray's {resource} resource, but there are {totals[resource]}")

    def needs(resource: str) -> Needs:
        if resource == "CPU":
            share = min(cores) / -(-wanted["CPU"] // len(cores))
            return {"num_cpus": int(share) or int(share * 1000) / 1000}  # Ray takes no fraction above 1
        return {"num_cpus": 0} | ({"num_gpus": 1} if resource == "GPU" else {"resources": {resource: 1}})

    return [(kind, needs(RESOURCES[kind])) for kind in kinds]


def make_actors(
    address: str, names: list[str] | None, options: ModelOptions, supervision: Supervision, folder: Path | None
) -> list[RayWorker]:
    connect(address)
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [
        RayWorker(needs, on_device(options, kind), supervision, folder and folder.absolute())
        for kind, needs in plan(names, options.device, nodes)
    ]


class SdgraphActor:
    """Supervises one worker process, which inherits the environment variables by which Ray assigns a card."""

    def __init__(self, options: ModelOptions, supervision: Supervision, folder: Path | None) -> None:
        log_to_stderr(supervision.debug)
        self._worker, self._instance_id = SupervisedWorker(options, supervision, folder), uuid.uuid4().hex

    def call(self, method: str, *arguments: Any) -> tuple[Any, dict[str, Any], str]:
        import ray

        try:
            value = getattr(self._worker, method)(*arguments)
        except SdgraphError as error:  # returned, because Ray would wrap it in a traceback
            value = error
        context, report = ray.get_runtime_context(), self._worker.report()
        cards = [card for ids in context.get_accelerator_ids().values() for card in ids]
        device = ":".join([report["device"].partition(":")[0], *cards[:1]])
        return value, report | {"device": device}, self._instance_id


class RayWorker:
    def __init__(self, needs: Needs, options: ModelOptions, supervision: Supervision, folder: Path | None) -> None:
        self.device = options.device
        self._needs, self._arguments = needs, (options, supervision, folder)
        self._actor: Any = None
        self._instance_id: str | None = None
        self._last_report: dict[str, Any] = {"format": 1, "device": self.device, "stages": []}
        self._past: dict[str, list[Any]] = {"fallbacks": [], "restarts": []}

    def start(self) -> ModelInfo:
        return self._call("start")

    def render(self, request: Request, progress: Progress | None = None) -> list[Image.Image]:
        """The steps aren't reported, only whole batches."""
        return self._call("render", request)

    def find_fault(self, requests: Sequence[Request]) -> tuple[int, str] | None:
        return self._call("find_fault", requests)

    def report(self) -> dict[str, Any]:
        return self._last_report | {key: past + self._last_report.get(key, []) for key, past in self._past.items()}

    def close(self) -> None:
        import ray

        if self._actor is not None:
            ray.kill(self._actor)

    def _call(self, method: str, *arguments: Any) -> Any:
        import ray

        if self._actor is None:
            actor_class = ray.remote(max_restarts=-1, max_task_retries=MOST_RESTARTS)(SdgraphActor)
            self._actor = actor_class.options(**self._needs).remote(*self._arguments)
        try:
            value, report, instance_id = ray.get(self._actor.call.remote(method, *arguments))
        except ray.exceptions.RayError as error:
            raise SdgraphError(f"Ray gave up on its actor: {summarise(error)}") from error
        if self._instance_id not in (None, instance_id):
            self._past = {key: self.report()[key] for key in self._past}
            self._past["restarts"].append({"stage": method, "kind": "unknown", "error": "Ray restarted the actor"})
        self._last_report, self._instance_id, self.device = report, instance_id, report["device"]
        if isinstance(value, SdgraphError):
            raise value
        return value
