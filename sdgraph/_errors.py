"""The errors that sdgraph raises on purpose."""


class SdgraphError(Exception):
    """A failure whose message says what happened and what to do."""


class InputError(SdgraphError, ValueError):
    """A bad argument or file. The command line exits with status 2."""


class CaptureError(SdgraphError, RuntimeError):
    """A fallback or rescue was needed, and strict mode forbids it."""


class DeviceLostError(SdgraphError, RuntimeError):
    """The device no longer works in this process."""


class RestartNeeded(SdgraphError, RuntimeError):
    """A supervised worker asks to be started again, with these environment variables."""

    def __init__(self, reason: str, variables: dict[str, str]) -> None:
        super().__init__(reason)
        self.variables = variables
