"""The workers of a run."""

from __future__ import annotations

from pathlib import Path

from ..pipeline.options import ModelOptions
from .dispatch import Worker
from .supervision import Supervision
from .supervisor import SupervisedWorker


def hire(options: ModelOptions, supervision: Supervision, report_folder: Path | None) -> list[Worker]:
    """The workers start when they are first used."""
    return [SupervisedWorker(options, supervision, report_folder)]
