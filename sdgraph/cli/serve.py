"""`sdgraph serve`."""

from __future__ import annotations

import importlib.util
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click
import platformdirs

from sdgraph._errors import InputError
from sdgraph.serve.limits import Limits

from .flags import Flags, model_flags, model_options, supervision, supervision_flags, switch, was_typed

_COUNT = click.IntRange(min=1)
_RETRY_SECONDS = 1800


@click.command()
@click.option("--host", default="127.0.0.1", help="Any address but loopback needs --api_key or --no_auth.")
@click.option("--port", type=click.IntRange(0, 65535), default=7860, help="0 picks a free port.")
@click.option("--api_key", envvar="SDGRAPH_API_KEY", show_envvar=True, help="Clients send it as a bearer token, "
              "or as the password of basic authentication.")  # fmt: skip
@switch("--no_auth", help="Answer anyone who can reach --host, under any host name.")
@click.option("--warm", metavar="SHAPES", help="Capture these before /health says ready, such as 512x512,768x768x2.  "
              "[default: the model's size, batch size 1]")  # fmt: skip
@click.option("--batch_sizes", default="1,2,4", help="The batch sizes to warm, for shapes that name none.")
@click.option("--devices", metavar="LIST", help="Run a worker on each of these, such as hpu:0,hpu:1, or on all.")
@click.option("--ckpt_dir", metavar="FOLDER", help="Requests may also name the models in this folder.")
@click.option("--vae_dir", metavar="FOLDER", help="Requests may name the VAEs in this folder.")
@click.option("--controlnet_dir", metavar="FOLDER", help="Requests may name the ControlNets in this folder.")
@click.option("--outdir", metavar="FOLDER", help="Where a request's save_images saves.  [default: nowhere]")
@click.option("--page_dir", metavar="FOLDER", envvar="SDGRAPH_PAGE_DIR", show_envvar=True, help="Where the page's "
              "pictures and jobs are kept.  [default: in your user data folder]")  # fmt: skip
@switch("--log_json", help="Also write each request's line to stdout, as JSON.")
@click.option("--max_queue", type=_COUNT, default=Limits.queue, help="Waiting requests; more are answered 429.")
@click.option("--max_side", type=_COUNT, default=Limits.side, help="The largest width or height.")
@click.option("--max_steps", type=_COUNT, default=Limits.steps, help="The most steps in a request.")
@click.option("--max_images", type=_COUNT, default=Limits.images, help="The most pictures in a request.")
@click.option("--max_frames", type=_COUNT, default=Limits.frames, help="The most frames in a video.")
@click.option("--max_body_mb", type=_COUNT, default=Limits.body_mb, help="The largest request body.")
@click.option("--max_page_pictures", type=_COUNT, default=Limits.page_pictures, help="The most pictures that the page "
              "keeps for one browser.")  # fmt: skip
@click.option("--max_page_mb", type=_COUNT, default=Limits.page_mb, help="The most that the page keeps for everyone.")
@model_flags
@supervision_flags
def serve(**flags: Any) -> None:
    """Serve a web page, and the OpenAI and A1111 picture APIs. Graphs are captured unless --backend is eager."""
    if not all(map(importlib.util.find_spec, ("fastapi", "python_multipart", "prometheus_client", "uvicorn"))):
        raise InputError("the server needs more packages; install them with: pip install 'sdgraph[serve]'")
    from sdgraph.host.logs import log_to_stderr
    from sdgraph.host.paths import user_path
    from sdgraph.jobs.record import make_writable
    from sdgraph.serve.access import Access
    from sdgraph.serve.model_store import Folders, ModelStore
    from sdgraph.serve.request_log import RequestLog
    from sdgraph.serve.server import run
    from sdgraph.serve.service import Service
    from sdgraph.workers.pool import local_cards
    from sdgraph.workers.warm_up import parse_shapes

    log_to_stderr(flags["debug"])
    access = Access(flags["host"], flags["api_key"], flags["no_auth"])
    limits = Limits(*(flags[f"max_{field.name}"] for field in fields(Limits)))
    shapes, timeouts = parse_shapes(flags["warm"] or "", _batch_sizes(flags)), supervision(flags)
    options = replace(model_options(flags | {"use_graph": True}), capture="background")
    outdir = flags["outdir"] and str(user_path(flags["outdir"]).absolute())
    store = ModelStore(options, Folders(flags["ckpt_dir"], flags["vae_dir"], flags["controlnet_dir"], outdir))
    if outdir:
        make_writable(Path(outdir))
    cards = local_cards(options, flags["devices"])
    service = Service(store, cards, replace(timeouts, retry_after=_RETRY_SECONDS), shapes, limits)
    page_dir = user_path(flags["page_dir"] or platformdirs.user_data_path("sdgraph") / "page").absolute()
    run(service, access, flags["port"], page_dir, RequestLog(flags["log_json"]))


def _batch_sizes(flags: Flags) -> list[int]:
    if not (flags["warm"] or was_typed("batch_sizes")):
        return [1]
    text = flags["batch_sizes"]
    try:
        return [int(size) for size in text.split(",")]
    except ValueError:
        raise InputError(f"--batch_sizes {text!r} must be numbers with commas between, such as 1,2,4") from None
