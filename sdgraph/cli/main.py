"""The `sdgraph` command."""

from __future__ import annotations

import importlib
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import click

from sdgraph._errors import InputError, SdgraphError
from sdgraph._version import __version__

_COMMANDS = {
    "txt2img": "generate",
    "img2img": "generate",
    "txt2vid": "generate",
    "img2vid": "generate",
    "upscale": "upscale",
    "serve": "serve",
    "warmup": "cache",
    "cache": "cache",
    "inspect": "inspect",
    "quantize": "quantize",
    "bench": "bench",
    "doctor": "doctor",
    "diagnose": "diagnose",
    "explain": "explain",
    "selftest": "selftest",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = _COMMANDS.get(cmd_name)
        return getattr(importlib.import_module(f".{module}", __package__), cmd_name) if module else None


def _with_underscores(name: str) -> str:
    return name.replace("-", "_")


@click.group(
    cls=_Commands,
    context_settings={
        "show_default": True,
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": _with_underscores,
    },
)
@click.version_option(__version__)
def sdgraph() -> None:
    """Stable Diffusion through captured graphs."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status = sdgraph.main(arguments, "sdgraph", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.NoSuchOption as error:
        _fail(_describe_wrong_flag(error), error.exit_code)
    except click.ClickException as error:
        _fail(" ".join(error.format_message().split()), error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        _fail("interrupted", 1)
    except SdgraphError as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except Exception as error:
        _fail(_describe_unexpected(error), 1)
    sys.exit(status if isinstance(status, int) else 0)


def _describe_wrong_flag(error: click.NoSuchOption) -> str:
    from sdgraph.api.other_names import right_name

    def flags_of(command: click.Command) -> dict[str, str]:
        return {_with_underscores(flag.lstrip("-")): flag for param in command.params for flag in param.opts[::-1]}

    message, wrong = f"No such option: {error.option_name}.", _with_underscores(error.option_name.lstrip("-"))
    if error.ctx is None:
        return message
    name, flags = str(error.ctx.command.name), flags_of(error.ctx.command)
    right = right_name(wrong, flags)
    if name.startswith("txt2") and (sibling := sdgraph.get_command(error.ctx, name.replace("txt", "img"))):
        theirs = flags_of(sibling)
        if (found := right_name(wrong, theirs)) and found not in flags:
            return f"{message} To start from a picture, use sdgraph {sibling.name}, which has {theirs[found]}."
    return f"{message} Did you mean {flags[right]}?" if right else f"{message} --help lists them all."


def _describe_unexpected(error: Exception) -> str:
    from sdgraph.diagnosis.failure_report import write_failure_report
    from sdgraph.diagnosis.matcher import diagnose_error
    from sdgraph.reporting.report import summarise

    cause, trace = diagnose_error(error, phase="load", device="auto"), "".join(traceback.format_exception(error))
    path = write_failure_report(
        None,
        error=summarise(error),
        traceback=trace,
        cause=cause,
        device="auto",
        stage=None,
        shapes=None,
        command=sys.argv,
    )
    return f"{summarise(error)}\n  cause: {cause.cause}\n  fix:   {cause.fix}\n  report: {path}"


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"sdgraph: error: {message}", err=True)
    sys.exit(status)
