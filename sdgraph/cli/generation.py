"""From the flags of `txt2img` and `img2img` to a finished run."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from sdgraph._errors import InputError
from sdgraph.api.fields import declarations
from sdgraph.api.options import ModelInfo, ModelOptions
from sdgraph.api.request import Item, Settings
from sdgraph.formats.locate import locate
from sdgraph.formats.model_hash import ModelHash
from sdgraph.host.files import write_over
from sdgraph.host.logs import log_to_stderr
from sdgraph.host.text import decode
from sdgraph.jobs.dispatch import Dispatch
from sdgraph.jobs.job import Job
from sdgraph.jobs.outputs import Outputs
from sdgraph.jobs.record import Record, RunFolder
from sdgraph.workers.pool import make_workers

from .flags import Flags, model_options, supervision
from .resume import flags_to_record, run_to_resume

log = logging.getLogger("sdgraph")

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
    with contextlib.closing(RunFolder(Path(flags["outdir"]).expanduser())) as folder:
        record = run_to_resume(command, flags, folder) if flags["resume"] else None
        if record and record.finished:
            log.info("that run is already complete, in %s", folder.outdir)
            return
        job, limits, options = _job(command, flags), supervision(flags), model_options(flags)
        _check_against_yaml(job, options)
        workers = make_workers(options, limits, folder.outdir, flags["devices"], flags["ray"])
        folder.open()
        _check_report_path(flags["report"])
        if record:
            folder.hold(record)
        else:
            if flags["from_file"]:
                copy, count = folder.copy_prompts(Path(flags["from_file"]).expanduser())
                job = replace(job, prompt_file=copy, prompt_count=count)
            record = folder.begin(command, flags_to_record(flags), job)
        if flags["from_file"]:
            job = replace(job, prompt_file=folder.prompts_of(record), prompt_count=record.prompt_count)
        outputs = Outputs(folder, record, job)
        _run(Dispatch(job, workers, outputs, ModelHash(options.ckpt)), outputs, folder, record, flags["report"])


def _run(dispatch: Dispatch, outputs: Outputs, folder: RunFolder, record: Record, report_file: str | None) -> None:
    try:
        dispatch.run()
        folder.finish(record)
    except BaseException as error:
        if isinstance(error, InputError) and not outputs.saved:
            folder.abandon(record)
        else:
            log.info("the run is unfinished; the same command with --resume completes it")
        with contextlib.suppress(OSError):
            _write_report(report_file, dispatch.report())
        raise
    report = dispatch.report()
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


def _job(command: str, flags: Flags) -> Job:
    samplers = {flags["sampler"], flags["k_sampler"], *(name for name in ("plms", "dpm") if flags[name])} - {None}
    if len(samplers) > 1:
        raise InputError(f"the flags name several samplers ({', '.join(sorted(samplers))}); choose one")
    if command == "img2img" and not flags["init_img"]:
        raise InputError("img2img needs a picture to start from; pass --init-img FILE")
    for network, picture in (("controlnet", "control_image"), ("ip_adapter", "ip_image")):
        if len(flags[network]) != len(flags[picture]):
            raise InputError(f"give one --{picture} FILE for each --{network}")
    values = {
        field.name: flags[declared.flag_name]
        for field, declared in declarations(Settings)
        if declared.flags and flags.get(declared.flag_name) not in (None, "")
    }
    prompt, negative = (text and decode(os.fsencode(text)) for text in (flags["prompt"], flags["negative_prompt"]))
    return Job(
        Item(prompt, flags["seed"], negative, flags["scale"]),
        Settings.given(**values | {"sampler": next(iter(samplers), None)}),
        flags["n_samples"],
        flags["n_iter"],
        repeat=flags["repeat"],
        stream=flags["seed_mode"] == "stream",
        fixed_code=flags["fixed_code"],
        n_rows=flags["n_rows"],
        saves_pictures=not flags["skip_save"],
        saves_grids=not flags["skip_grid"],
        latent_shape=(flags["C"], flags["f"]),
    )


def _check_against_yaml(job: Job, options: ModelOptions) -> None:
    """With a yaml, a bad size shows now; without one, once the model is loaded."""
    located = locate(options.ckpt, options.config)
    if located.spec:
        job.check(ModelInfo.of(located.spec, located.path, options))


def _check_report_path(name: str | None) -> None:
    if name is None:
        return
    path = Path(name)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not (os.access(path, os.W_OK) or (path.parent.is_dir() and os.access(path.parent, os.W_OK))):
        raise InputError(f"can't write the report to {name}; give --report a file in a folder that you can write to")


def _write_report(name: str | None, report: dict[str, Any]) -> None:
    if name:
        write_over(Path(name), json.dumps(report, indent=1) + "\n")
