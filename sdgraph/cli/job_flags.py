"""From the flags of `txt2img` and `img2img` to the pictures that they ask for."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from pathlib import Path

from sdgraph._errors import InputError
from sdgraph.api.fields import declarations
from sdgraph.api.request import Item, Settings
from sdgraph.host.input_files import content_hash
from sdgraph.host.paths import user_path
from sdgraph.host.text import decode
from sdgraph.jobs.comparison import parse_axes
from sdgraph.jobs.input_folder import Input, inputs_in
from sdgraph.jobs.job import Job
from sdgraph.jobs.outputs import Outputs
from sdgraph.jobs.prompt_file import bad_line, clean_lines
from sdgraph.jobs.record import Record, RunFolder

from .flags import Flags

log = logging.getLogger("sdgraph")


def job_of(command: str, flags: Flags) -> Job:
    samplers = {flags["sampler"], flags["k_sampler"], *(name for name in ("plms", "dpm") if flags[name])} - {None}
    if len(samplers) > 1:
        raise InputError(f"the flags name several samplers ({', '.join(sorted(samplers))}); choose one")
    if command.startswith("img") and not flags["init_img"]:
        raise InputError(f"{command} needs a picture to start from; pass --init-img FILE")
    for network, picture in (("controlnet", "control_image"), ("ip_adapter", "ip_image")):
        if len(flags[network]) != len(flags[picture]):
            raise InputError(f"give one --{picture} FILE for each --{network}")
    values = {
        field.name: flags[declared.flag_name]
        for field, declared in declarations(Settings)
        if declared.flags and flags.get(declared.flag_name) not in (None, "")
    }
    if inputs := _inputs(flags):
        values |= {"init_image": inputs[0].picture, "mask": inputs[0].mask or values.get("mask")}
    if flags["compare"] and (inputs or flags["from_file"]):
        raise InputError("--compare is for one prompt and one input picture; to compare prompts, use prompt=A,B")
    prompt, negative = (text and decode(os.fsencode(text)) for text in (flags["prompt"], flags["negative_prompt"]))
    return Job(
        Item(prompt, flags["seed"], negative, flags["scale"], flags["variation_seed"], flags["variation_strength"]),
        Settings.given(**values | {"sampler": next(iter(samplers), None)}),
        1 if flags["compare"] else flags["n_samples"],
        flags["n_iter"],
        prompt_source=flags["from_file"] or "",
        lines_have_settings=flags.get("lines_have_settings", True),
        repeat=flags["repeat"],
        inputs=inputs,
        axes=parse_axes([decode(os.fsencode(text)) for text in flags["compare"] if text], bool(flags["lora"])),
        stream=flags["seed_mode"] == "stream",
        fixed_code=flags["fixed_code"],
        n_rows=flags["n_rows"],
        saves_pictures=not flags["skip_save"],
        saves_grids=not flags["skip_grid"],
        file_format=flags["format"].replace("jpg", "jpeg"),
        quality=flags["quality"],
        latent_shape=(flags["C"], flags["f"]),
    )


def _inputs(flags: Flags) -> tuple[Input, ...]:
    if not flags.get("init_img") or not (folder := user_path(flags["init_img"])).is_dir():
        return ()
    masks = flags["mask"] and user_path(flags["mask"])
    return inputs_in(folder, masks if masks and masks.is_dir() else None)


def picture_hashes(job: Job, flags: Flags) -> dict[str, str]:
    given = [flags.get(declared.flag_name) for _, declared in declarations(Settings) if declared.open]
    names = [name for one in given for name in (one if isinstance(one, (list, tuple)) else [one]) if name]
    paths = [*(user_path(name).absolute() for name in names), *(path for one in job.inputs for path in one.files)]
    return {str(path): content_hash(path) for path in paths if path.is_file()}


def with_prompt_file(job: Job, source: Path, folder: RunFolder) -> Job:
    """Copy the prompt file into the output folder, and check its lines as far as is possible without the model."""
    job = replace(job, prompt_file=folder.copy_prompts(clean_lines(source)))
    count = 0
    for line in job.lines():
        try:
            job.request_for(line.changes)
        except InputError as error:
            raise bad_line(job.prompt_source, line.number, error) from None
        count += line.pictures
    if not count:
        raise InputError(f"{source} holds no prompts; put one on each line")
    return replace(job, prompt_count=count)


def adopt_edited_prompts(job: Job, folder: RunFolder, record: Record, outputs: Outputs) -> None:
    """Let a resumed run use the edited prompt file, if only lines without a finished picture have changed."""
    if not Path(job.prompt_source).is_file():
        return
    old, new = list(job.lines()), list(with_prompt_file(job, Path(job.prompt_source), folder).lines())
    if [line[1:] for line in old] == [line[1:] for line in new]:
        return
    changed = {before.number for before, now in zip(old, new, strict=False) if before[1:] != now[1:]}
    is_drawn = any(number in changed and outputs.is_done(index) for index, number in enumerate(job.line_numbers()))
    if is_drawn or [line.pictures for line in old] != [line.pictures for line in new]:
        log.warning(
            "%s has changed too much to resume with; using the lines that the run began with", job.prompt_source
        )
    else:
        log.info("continuing with %d edited line(s) of %s", len(changed), job.prompt_source)
        folder.adopt_prompts(record)
