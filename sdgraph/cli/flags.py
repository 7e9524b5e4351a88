"""Flags that several commands share, and their conversion to option objects."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from sdgraph._errors import InputError
from sdgraph.workers.supervision import Supervision

if TYPE_CHECKING:
    from sdgraph.api.options import ModelOptions

log = logging.getLogger("sdgraph")

Flags = dict[str, Any]
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def combine_decorators(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def switch(*names: str, help: str = "", hidden: bool = False) -> Decorator:
    return click.option(*names, is_flag=True, help=help, hidden=hidden)


model_flags = combine_decorators(
    click.option(
        "--ckpt", help="A checkpoint, a diffusers folder, or hf:owner/repo[/file].  [default: the demo model]"
    ),
    click.option("--config", help="The model's yaml.  [default: one beside the checkpoint, else read from its shapes]"),
    click.option("--vae", metavar="FILE", help="Use this VAE instead of the checkpoint's."),
    click.option("--lora", metavar="FILE[:STRENGTH]", multiple=True, help="Apply a LoRA. Repeatable."),
    click.option("--lora_dir", metavar="FOLDER", help="Where <lora:name:strength> in a prompt is looked up."),
    click.option("--embeddings_dir", metavar="FOLDER", help="Textual inversions, which prompts use by file name."),
    click.option("--controlnet", metavar="PATH", multiple=True, help="A ControlNet's file or folder. Repeatable."),
    click.option("--ip_adapter", metavar="FILE", multiple=True, help="An IP-Adapter. Repeatable."),
    click.option(
        "--image_encoder",
        metavar="PATH",
        multiple=True,
        help="The IP-Adapters' CLIP vision model.  [default: the folder image_encoder beside each]",
    ),
    click.option("--refiner", metavar="PATH", help="A second checkpoint, which does the last steps."),
    switch("--zero_snr", help="The model was trained with zero terminal SNR, and its file doesn't say so."),
    click.option("--clip_skip", type=int, help="Take the text encoder's Nth layer from the end."),
    switch(
        "--use_graph",
        "--use_hpu_graph",
        "use_graph",
        help="Capture each network as a graph, once for each input shape, and replay it.",
    ),
    click.option(
        "--backend",
        default="auto",
        help="The backend to try first, such as fx, cuda or compile. Any but auto and eager implies --use_graph.",
    ),
    click.option("--device", default="auto", help="auto, cpu, cuda[:N], hpu, xpu, mps, lazy, xla or tt."),
    click.option("--text_device", help="Run the text encoder on this device, such as cpu."),
    click.option("--vae_device", help="Run the VAE on this device."),
    click.option("--solver_device", help="cpu runs the sampler's update on the host."),
    click.option(
        "--precision",
        type=click.Choice(["auto", "full", "mixed", "autocast", "fp32", "fp16", "bf16"]),
        default="auto",
        help="full is float32. mixed keeps float32 tensors, and multiplies in 16 bits. autocast is the device's usual "
        "16-bit type. auto is 16-bit on an accelerator; on a CPU it is mixed with graphs, and full without.",
    ),
    click.option("--max_memory", type=float, metavar="GB", help="Plan each worker's memory to stay under this."),
    switch("--bf16", help="The same as --precision bf16."),
    click.option("--softmax_flavor", type=click.Choice(["0", "1"]), default="1", help="On Gaudi: 0 exact, 1 fast."),
    switch("--strict", help="Stop with an error instead of falling back to a slower way of running."),
    switch("--debug", help="Log more, and turn on the vendor's own debug switches."),
)

supervision_flags = combine_decorators(
    click.option(
        "--capture_timeout",
        default=Supervision.capture_timeout,
        help="Restart a worker that makes no progress for this many seconds in start-up, loading or capture.",
    ),
    click.option(
        "--step_timeout",
        default=Supervision.step_timeout,
        help="Restart a worker that makes no progress for this many seconds at any other time.",
    ),
)


def was_typed(flag: str) -> bool:
    return click.get_current_context().get_parameter_source(flag) is click.core.ParameterSource.COMMANDLINE


def split_lora(text: str) -> tuple[str, float]:
    name, _, strength = text.rpartition(":")
    if name and not os.path.exists(text):
        try:
            return name, float(strength)
        except ValueError:
            if os.path.exists(name):
                raise InputError(f"--lora {text}: the strength must be a number, as in {name}:0.8") from None
    return text, 1.0


def model_options(flags: Flags) -> ModelOptions:
    """Validate the model flags. If they name no checkpoint, log that the demo model is used."""
    from sdgraph.api.options import ModelOptions
    from sdgraph.formats.locate import locate

    same = ("ckpt", "config", "vae", "lora_dir", "clip_skip", "device", "softmax_flavor", "strict", "max_memory")
    also = ("text_device", "vae_device", "solver_device", "refiner", "embeddings_dir", "zero_snr")
    options = ModelOptions(
        loras=tuple(map(split_lora, flags["lora"])),
        backend=flags["backend"] if flags["use_graph"] or flags["backend"] != "auto" else "eager",
        precision="bf16" if flags["bf16"] else flags["precision"],
        auto_is_mixed=flags.get("auto_is_mixed", True),
        controlnets=tuple(flags["controlnet"]),
        ip_adapters=tuple(flags["ip_adapter"]),
        image_encoders=tuple(flags["image_encoder"]),
        **{name: flags[name] for name in (*same, *also)},
    ).checked()
    if options.ckpt is None and (spec := locate(None, options.config).spec):
        words = ", ".join(spec.defaults.vocabulary)
        log.info("using the demo model, which knows only: %s. For a real one, pass --ckpt FILE [--config YAML]", words)
    return options


def supervision(flags: Flags) -> Supervision:
    return Supervision(flags["capture_timeout"], flags["step_timeout"], flags["debug"])
