"""A request that the server has accepted."""

from __future__ import annotations

from typing import Any

from sdgraph.jobs.task import Task

from .model_store import Model


class ServerTask(Task):
    def __init__(self, api: str, model: Model, *details: Any) -> None:
        super().__init__(*details)
        self.api, self.model = api, model
