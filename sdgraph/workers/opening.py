"""Builds a pipeline in this process.

Imports are deferred, since a device's variables must be set before torch loads.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from sdgraph.api.options import ModelOptions
from sdgraph.formats.locate import locate
from sdgraph.host.memory_plan import MemoryPlan
from sdgraph.runtime.runner import GraphRunner, engine_of

if TYPE_CHECKING:
    from sdgraph.pipeline.local_pipeline import LocalPipeline


def open_runner(options: ModelOptions) -> GraphRunner:
    """Set the device's environment variables and import torch. Call this before `load_pipeline`."""
    started, precision = time.perf_counter(), options.graph_precision
    runner = GraphRunner(options.device, options.backend, options.strict, capture=options.capture, precision=precision)
    engine = engine_of(runner)
    engine.phases.seconds["import"] += time.perf_counter() - started
    if engine.fallback_chain("", engine.device)[0] == "fx":
        engine.device.prepare_kernels()
    return runner


def import_networks(runner: GraphRunner) -> None:
    """Import diffusers and transformers, which takes seconds."""
    with engine_of(runner).phases.doing("import"):
        from sdgraph.models.networks import import_libraries

        import_libraries()


def load_pipeline(options: ModelOptions, runner: GraphRunner, plan: MemoryPlan | None = None) -> LocalPipeline:
    import_networks(runner)
    with engine_of(runner).phases.doing("load"):
        from sdgraph.pipeline.diffusers_pipeline import DiffusersPipeline
        from sdgraph.pipeline.pipeline import Pipeline

        kind = Pipeline if locate(options.ckpt, options.config).is_native else DiffusersPipeline
        return kind(options, runner, plan)
