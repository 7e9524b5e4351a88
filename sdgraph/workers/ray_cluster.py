"""Starts a private Ray instance that talks to 127.0.0.1 alone, or joins a cluster."""

from __future__ import annotations

import ipaddress
import logging
import os
import signal
import socket
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from sdgraph._errors import InputError, SdgraphError

from .sweeper import sweep_after_exit

# Despite its name, this works on Linux too. At 0, Ray binds to loopback and doesn't look for a route to 8.8.8.8.
_LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_OBJECT_STORE_BYTES = 256 << 20  # only requests and pictures pass through it
_CONNECT_SECONDS = 10


def connect(address: str) -> None:
    """Start or join Ray. Call this before importing Ray, which reads its environment variables at import."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local":
        os.environ[_LOOPBACK_ONLY] = "0"
        if os.name == "posix":
            sweep_after_exit()
        _initialise(
            address="local",
            _node_ip_address="127.0.0.1",
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
        )
        return
    if address != "auto" and _is_loopback(_reachable_host(address)):
        os.environ.setdefault(_LOOPBACK_ONLY, "0")
    try:
        _initialise(address=address)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"can't join the Ray cluster at {address}: {' '.join(str(error).split())}") from error


def _initialise(**settings: Any) -> None:
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        # Ray has no switch for either. Its API server starts even without the dashboard and usage statistics, and
        # asks three clouds' metadata services where it is; TPU detection asks Google's.
        with (
            mock.patch("ray._private.node.Node.start_api_server"),
            mock.patch("ray._private.accelerators.tpu._get_tpu_metadata", return_value=None),
        ):
            ray.init(logging_level=logging.ERROR, **settings)
    except AttributeError as error:
        raise SdgraphError(
            f"Ray {ray.__version__} can't be kept off the network ({error}); run: pip install 'sdgraph[ray]'"
        ) from error
    signal.signal(signal.SIGTERM, on_terminate)  # Ray's handler would skip sdgraph's clean-up


def _reachable_host(address: str) -> str:
    """Return the address's host if something listens there. Ray would keep trying a wrong address for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise InputError(f"--ray {address!r} must be local, auto, HOST:PORT or ray://HOST:PORT")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"no Ray cluster answers at {address} ({error}); check it with `ray status`") from error
    return host


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
