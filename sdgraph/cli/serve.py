"""`sdgraph serve`."""

from __future__ import annotations

import importlib.util
from typing import Any

import click

from sdgraph._errors import InputError
from sdgraph.serve.limits import Limits

from .flags import model_flags, model_options, parse_shapes, supervision, supervision_flags, switch

_COUNT = click.IntRange(min=1)


@click.command()
@click.option("--host", default="127.0.0.1", help="Any address but loopback needs --api_key or --no_auth.")
@click.option("--port", type=click.IntRange(0, 65535), default=7860, help="0 takes a free one.")
@click.option("--api_key", envvar="SDGRAPH_API_KEY", show_envvar=True, help="Clients send it as a bearer token, "
              "or as the password of basic authentication.")  # fmt: skip
@switch("--no_auth", help="Answer anyone who can reach --host, under any host name.")
@click.option("--warm", metavar="SHAPES", help="Capture these before /health says ready, such as 512x512,768x768x2.  "
              "[default: the model's size, batch size 1]")  # fmt: skip
@click.option("--batch_sizes", default="1,2,4", help="The batch sizes to warm, for shapes that name none.")
@click.option("--devices", metavar="LIST", help="Run a worker on each of these, such as hpu:0,hpu:1, or on all.")
@click.option("--ckpt_dir", metavar="FOLDER", help="Requests may also name the models in this folder.")
@click.option("--max_queue", type=_COUNT, default=Limits.queue, help="Waiting requests; more are answered 429.")
@click.option("--max_side", type=_COUNT, default=Limits.side, help="The largest width or height.")
@click.option("--max_steps", type=_COUNT, default=Limits.steps, help="The most steps in a request.")
@click.option("--max_images", type=_COUNT, default=Limits.images, help="The most pictures in a request.")
@click.option("--max_body_mb", type=_COUNT, default=Limits.body_mb, help="The largest request body.")
@model_flags
@supervision_flags
def serve(**flags: Any) -> None:
    """Serve a web page, and the OpenAI and A1111 picture APIs. Graphs are captured unless --backend is eager."""
    if not all(map(importlib.util.find_spec, ("fastapi", "gradio", "prometheus_client", "uvicorn"))):
        raise InputError("the server needs more packages; install them with: pip install 'sdgraph[serve]'")
    from sdgraph.host.logs import log_to_stderr
    from sdgraph.serve.access import Access
    from sdgraph.serve.model_store import ModelStore
    from sdgraph.serve.server import run
    from sdgraph.serve.service import Service
    from sdgraph.workers.pool import local_cards

    log_to_stderr(flags["debug"])
    access = Access(flags["host"], flags["api_key"], flags["no_auth"])
    limits = Limits(*(flags[f"max_{name}"] for name in ("queue", "side", "steps", "images", "body_mb")))
    shapes, timeouts = _shapes(flags["warm"], flags["batch_sizes"]), supervision(flags)
    options = model_options(flags | {"use_graph": True})
    store = ModelStore(options, flags["ckpt_dir"])
    run(Service(store, local_cards(options, flags["devices"]), timeouts, shapes, limits), access, flags["port"])


def _shapes(warm: str | None, batch_sizes: str) -> list[tuple[int, int, int]]:
    try:
        sizes = [int(size) for size in batch_sizes.split(",")]
    except ValueError:
        raise InputError(f"--batch_sizes {batch_sizes!r} must be numbers with commas between, such as 1,2,4") from None
    shapes = []
    for text in warm.split(",") if warm else []:
        [(width, height, batch)] = parse_shapes(text)
        shapes += [(width, height, size) for size in ([batch] if text.lower().count("x") == 2 else sizes)]
    return shapes
