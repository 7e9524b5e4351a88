"""From the flags of `txt2img` and `img2img` to a finished run."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from sdgraph._errors import InputError, SdgraphError
from sdgraph.api.options import ModelInfo, ModelOptions
from sdgraph.formats.locate import locate
from sdgraph.host.files import write_over
from sdgraph.host.input_files import content_hash
from sdgraph.host.logs import log_to_stderr
from sdgraph.host.paths import user_path
from sdgraph.jobs.job import Job
from sdgraph.jobs.outputs import Outputs
from sdgraph.jobs.record import Record, RunFolder
from sdgraph.jobs.runner import JobRunner
from sdgraph.workers.pool import make_workers

from . import from_png
from .flags import Flags, model_options, supervision, was_typed
from .job_flags import adopt_edited_prompts, job_of, picture_hashes, with_prompt_file
from .resume import flags_to_record, run_to_resume

log = logging.getLogger("sdgraph")

_HOW_TO_RESUME = "to complete the run, repeat the command with --resume"
_IGNORED = {
    "laion400m": "pass the model with --ckpt and --config",
    "torchscript": "--use_graph does that job",
    "ipex": "--use_graph does that job",
}


def generate(command: str, flags: Flags) -> None:
    log_to_stderr(flags["debug"])
    for name, instead in _IGNORED.items():
        if flags[name]:
            log.warning("--%s is ignored; %s", name, instead)
    with contextlib.closing(RunFolder(user_path(flags["outdir"]))) as folder:
        record = run_to_resume(command, flags, folder) if flags["resume"] else None
        if record and record.finished:
            log.info("that run is already complete, in %s", folder.outdir)
            return
        wanted = from_png.fill_flags(command, flags) if flags["from_png"] and not record else None
        job, limits, options = job_of(command, flags), supervision(flags), model_options(flags)
        if not (record or wanted) and locate(options.ckpt, options.config).transformer:
            # The original scripts' three batches of three would take these models far longer than anyone expects.
            flags |= {name: 1 for name in ("n_samples", "n_iter") if not was_typed(name)}
            job = job_of(command, flags)
        if any(value.lora_strength is not None for axis in job.axes for value in axis.values):
            job, options = replace(job, compared_loras=tuple(p for p, _ in options.loras)), replace(options, loras=())
        _check_against_yaml(job, options)
        workers = make_workers(options, limits, folder.outdir, flags["devices"], flags["ray"])
        folder.open()
        _check_report_path(flags["report"])
        job, record, outputs = (
            _resume_run(job, flags, folder, record) if record else _begin_run(command, job, flags, folder)
        )
        runner = JobRunner(job, workers, outputs, has_embeddings=bool(options.embeddings_dir))
        _run(runner, outputs, folder, record, flags["report"])
        if wanted:
            from_png.compare(wanted, outputs.last_text)


def _begin_run(command: str, job: Job, flags: Flags, folder: RunFolder) -> tuple[Job, Record, Outputs]:
    if flags["from_file"]:
        job = with_prompt_file(job, user_path(flags["from_file"]), folder)
    hashes = picture_hashes(job, flags)
    record = folder.begin(command, flags_to_record(flags), job)
    folder.confirm_files(record, hashes)
    job = replace(job, prompt_file=folder.prompts_of(record)) if job.prompt_file else job
    return job, record, Outputs(folder, record, job)


def _resume_run(job: Job, flags: Flags, folder: RunFolder, record: Record) -> tuple[Job, Record, Outputs]:
    folder.lock(record)
    folder.confirm_files(record, {path: content_hash(Path(path)) for path in record.files})
    if flags["from_file"]:
        job = replace(job, prompt_file=folder.prompts_of(record), prompt_count=record.prompt_count)
    if added := [one.picture for one in job.inputs if str(one.picture) not in record.files]:
        raise InputError(f"{added[0]} wasn't there when the run began; move it away, or start afresh")
    outputs = Outputs(folder, record, job)
    if flags["from_file"]:
        adopt_edited_prompts(job, folder, record, outputs)
    return job, record, outputs


def _run(runner: JobRunner, outputs: Outputs, folder: RunFolder, record: Record, report_file: str | None) -> None:
    try:
        runner.run()
        folder.finish(record)
    except BaseException as error:
        if isinstance(error, InputError) and not outputs.saved:
            folder.abandon(record)
        elif not isinstance(error, KeyboardInterrupt):
            log.info("some pictures are missing; %s", _HOW_TO_RESUME)
        with contextlib.suppress(OSError):
            _write_report(report_file, runner.report())
        if isinstance(error, KeyboardInterrupt):
            raise SdgraphError(f"interrupted; {_HOW_TO_RESUME}") from None
        raise
    report = runner.report()
    _write_report(report_file, report)
    log.info(
        "%d pictures in %s: %.1f s in all (%s), %.3g images/s, capture time %.1f s, peak memory %.2f GB, %d fallbacks",
        report["images"],
        folder.outdir,
        report["seconds"],
        ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in report.get("start_seconds", {}).items()),
        report["images_per_second"],
        report["capture_seconds"],
        report["peak_memory_bytes"] / 1e9,
        len(report["fallbacks"]),
    )


def _check_against_yaml(job: Job, options: ModelOptions) -> None:
    """If the model has a yaml, refuse a bad size now. Otherwise that has to wait until the model is loaded."""
    located = locate(options.ckpt, options.config)
    if located.spec:
        job.check(ModelInfo.of(located.spec, located.path, options))


def _check_report_path(name: str | None) -> None:
    if name is None:
        return
    path = user_path(name)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not (os.access(path, os.W_OK) or (path.parent.is_dir() and os.access(path.parent, os.W_OK))):
        raise InputError(f"can't write the report to {name}; give --report a file in a folder that you can write to")


def _write_report(name: str | None, report: dict[str, Any]) -> None:
    if name:
        write_over(user_path(name), json.dumps(report, indent=1) + "\n")
