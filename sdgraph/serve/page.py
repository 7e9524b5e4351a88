"""The web page."""

from __future__ import annotations

import asyncio
import shutil
import tempfile
from collections import deque
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI

from sdgraph._errors import SdgraphError
from sdgraph.api.request import Item, Settings
from sdgraph.formats.spec import Defaults
from sdgraph.jobs.outputs import png_bytes
from sdgraph.sampling.samplers import SAMPLERS

from .service import Service, chosen_seed
from .task import ServerTask

_KEPT_FILES, _GALLERY_LENGTH = 512, 48
_UPDATE_SECONDS, _PANEL_SECONDS = 0.2, 2
_STAGE_COLUMNS = ["Device", "Stage", "Backend", "Captures", "Replays", "Eager calls", "Input shapes"]
_FALLBACK_COLUMNS = ["Device", "Stage", "From", "To", "Error", "Fix"]

Shown = list[tuple[str, str]]  # the gallery: files and their captions


class _Actions:
    """Gradio's own queue only carries the events; the pictures wait in the server's queue like any others."""

    def __init__(self, service: Service, folder: Path) -> None:
        self._service, self._folder = service, folder
        self._tasks: dict[ServerTask, str | None] = {}  # and the visitor that each is for
        self._files: deque[Path] = deque()

    async def generate(
        self,
        request: gr.Request,
        prompt: str,
        negative: str,
        width: int | None,
        height: int | None,
        steps: int,
        sampler: str | None,
        scale: float | None,
        seed: int | None,
        count: int | None,
        shown: Shown,
    ) -> AsyncIterator[tuple[Any, Any, Any]]:
        service = self._service
        try:
            settings = Settings(steps, sampler, width=width, height=height, prompt_syntax="a1111")
            first = Item(prompt, chosen_seed(seed), negative, scale)
            task = service.submit("page", service.store.current, settings, first, 1 if count is None else count)
        except SdgraphError as error:
            yield str(error), gr.skip(), gr.skip()
            return
        self._tasks[task] = request.session_hash
        try:
            while not task.done.done():
                done, total = task.step
                working = f"{task.progress:.0%}, step {done} of {total}" if total else "Starting"
                yield working if task.started else "Waiting for a worker", gr.skip(), gr.skip()
                await asyncio.sleep(_UPDATE_SECONDS)
        finally:
            service.scheduler.cancel(task)
            del self._tasks[task]
        fresh = await asyncio.to_thread(self._save, task)
        shown = [entry for entry in [*fresh, *shown] if Path(entry[0]).exists()][:_GALLERY_LENGTH]
        yield str(task.done.exception() or ("Cancelled" if task.cancelled else "Done")), shown, shown

    def cancel(self, request: gr.Request) -> None:
        for task, visitor in list(self._tasks.items()):
            if visitor == request.session_hash:
                self._service.scheduler.cancel(task)

    def panel(self) -> tuple[list[list[Any]], list[list[Any]]]:
        workers = self._service.status()["workers"]

        def rows(kind: str, *keys: str) -> list[list[Any]]:
            return [[worker["device"], *(entry[key] for key in keys)] for worker in workers for entry in worker[kind]]

        return (
            rows("stages", "stage", "backend", "captures", "replays", "eager_calls", "shape"),
            rows("fallbacks", "stage", "from", "to", "error", "fix"),
        )

    def _save(self, task: ServerTask) -> Shown:
        saved = []
        for item, picture in task.finished():
            path = Path(tempfile.mkdtemp(dir=self._folder)) / f"seed-{item.seed}.png"
            path.write_bytes(png_bytes(picture, parameters=picture.info["parameters"]))
            saved.append((str(path), f"seed {item.seed}"))
            self._files.append(path)
            if len(self._files) > _KEPT_FILES:
                shutil.rmtree(self._files.popleft().parent, ignore_errors=True)
        return saved


def mount(app: FastAPI, service: Service, folder: Path) -> None:
    """`folder` must be Gradio's own temporary folder, or it would keep a copy of each picture."""
    actions, info, limits = _Actions(service, folder), service.store.first.info, service.limits
    defaults = info.defaults if info else Defaults()
    with gr.Blocks(title="sdgraph", analytics_enabled=False) as page:
        gr.Markdown("# sdgraph")
        with gr.Row():
            with gr.Column():
                hint = f"This model knows only: {' '.join(defaults.vocabulary)}" if defaults.vocabulary else None
                prompt = gr.Textbox(defaults.prompt, label="Prompt", info=hint, elem_id="prompt")
                negative = gr.Textbox("", label="Negative prompt")
                with gr.Row():
                    width = _number(defaults.size if info else None, "Width", step=64)
                    height = _number(defaults.size if info else None, "Height", step=64)
                    steps = _number(min(20, limits.steps), "Steps")
                    count = _number(1, "Pictures")
                with gr.Row():
                    choices = [(sampler.label, name) for name, sampler in SAMPLERS.items()]
                    is_native = service.store.first.is_native  # diffusers' own pipelines keep their schedulers
                    sampler = gr.Dropdown(
                        choices, value=defaults.sampler if is_native else None, label="Sampler", visible=is_native
                    )
                    scale = gr.Number(defaults.scale if info else None, label="Guidance", step=0.5, min_width=100)
                    seed = _number(-1, "Seed", " (-1 is random)")
                with gr.Row():
                    start = gr.Button("Generate", variant="primary", elem_id="generate")
                    stop = gr.Button("Cancel", elem_id="cancel")
                status = gr.Textbox("", label="Progress", interactive=False, elem_id="status")
            gallery = gr.Gallery(
                label="Pictures", columns=3, interactive=False, buttons=["download", "fullscreen"], elem_id="gallery"
            )
        stages = gr.Dataframe(headers=_STAGE_COLUMNS, label="Stages", interactive=False, elem_id="stages")
        fallbacks = gr.Dataframe(
            headers=_FALLBACK_COLUMNS, label="Fallbacks", interactive=False, wrap=True, elem_id="fallbacks"
        )
        shown = gr.State([])
        quiet: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private", "concurrency_limit": None}
        inputs = [prompt, negative, width, height, steps, sampler, scale, seed, count, shown]
        gr.on([start.click, prompt.submit], actions.generate, inputs, [status, gallery, shown], **quiet)
        stop.click(actions.cancel, **quiet)
        gr.on([page.load, gr.Timer(_PANEL_SECONDS).tick], actions.panel, None, [stages, fallbacks], **quiet)
        page.unload(actions.cancel)
    page.queue(max_size=limits.queue)
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    gr.mount_gradio_app(app, page, "/", theme=theme, ssr_mode=False, footer_links=[], enable_monitoring=False)


def _number(value: int | None, label: str, note: str = "", step: int = 1) -> gr.Number:
    return gr.Number(value, label=label + note, precision=0, step=step, min_width=100, elem_id=label.lower())
