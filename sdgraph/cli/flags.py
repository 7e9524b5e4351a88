"""Flags that several commands share, and their conversion to option objects."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from typing import Any

import click

from sdgraph._errors import InputError
from sdgraph.api.fields import Declaration, declarations
from sdgraph.api.options import ModelOptions
from sdgraph.formats.locate import locate
from sdgraph.workers.supervision import Supervision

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


def declared_flag(default: Any, declared: Declaration) -> Decorator:
    """Make the flag for a field of `Settings` or `ModelOptions`."""
    names = (*declared.flags, declared.flag_name)
    if declared.kind is bool:
        return switch(*names, help=declared.help)
    kind = click.Choice(declared.choices) if declared.choices else declared.kind
    metavar = "FILE" if declared.open else declared.metavar
    return click.option(
        *names, type=kind, default=default, multiple=declared.multiple, help=declared.help, metavar=metavar
    )


_MODEL_FIELDS = [(field, declared) for field, declared in declarations(ModelOptions) if declared.flags]

model_flags = combine_decorators(
    *(declared_flag(field.default or None, declared) for field, declared in _MODEL_FIELDS),
    switch(
        "--use_graph",
        "--use_hpu_graph",
        "use_graph",
        help="Capture each network as a graph, once for each input shape, and replay it.",
    ),
    switch("--bf16", help="The same as --precision bf16."),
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
    """Check the model flags, and announce the demo model if that is what they mean."""
    values = {field.name: flags[declared.flag_name] for field, declared in _MODEL_FIELDS}
    values |= {field.name: tuple(values[field.name]) for field, declared in _MODEL_FIELDS if declared.multiple}
    values |= {name: tuple(map(split_lora, values[name])) for name in ("loras", "refiner_loras")}
    if flags["backend"] == "auto" and not flags["use_graph"]:
        values["backend"] = "eager"
    if flags["bf16"]:
        values["precision"] = "bf16"
    options = ModelOptions(**values, auto_is_mixed=flags.get("auto_is_mixed", True)).checked()
    if options.ckpt is None and (spec := locate(None, options.config).spec):
        words = ", ".join(spec.defaults.vocabulary)
        log.info("using the demo model, which knows only: %s. For a real one, pass --ckpt FILE [--config YAML]", words)
    return options


def supervision(flags: Flags) -> Supervision:
    return Supervision(flags["capture_timeout"], flags["step_timeout"], flags["debug"])
