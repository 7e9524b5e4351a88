"""Who may use the server."""

from __future__ import annotations

import base64
import hmac
import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.requests import cookie_parser

from sdgraph._errors import InputError

from .errors import RequestError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Access:
    host: str
    key: str | None = None
    open_to_all: bool = False

    def __post_init__(self) -> None:
        if self.key is not None and not self.key.strip():
            raise InputError("--api_key is empty")
        if self.key and self.open_to_all:
            raise InputError("--no_auth contradicts --api_key (or SDGRAPH_API_KEY); leave one out")
        if not (is_loopback(self.host) or self.key or self.open_to_all):
            raise InputError(
                f"--host {self.host} would let other machines in; add --api_key KEY, or --no_auth to allow anyone"
            )

    def check(self, method: str, path: str, headers: Mapping[str, str]) -> None:
        if path == "/health":
            return
        if self.key:
            # The page's own files are public, so that the page can ask for the key.
            is_public = path == "/" or path.startswith("/static/")
            has_key = hmac.compare_digest(_presented_key(headers.get("authorization", "")), self.key.encode())
            if not (is_public or has_key or (is_for_page(path) and self._has_page_cookie(headers))):
                raise RequestError("the API key is missing or wrong", status=401)
        elif not self.open_to_all and not is_loopback(_url_part(f"//{headers.get('host', '')}", "hostname")):
            # A web site can point its own name at 127.0.0.1, and so reach this server from the user's browser.
            raise RequestError(
                "this server answers only as localhost; start it with --api_key or --no_auth", status=403
            )
        if method not in ("GET", "HEAD") and _is_from_another_site(headers):
            raise RequestError("requests from other web sites are refused", status=403)

    def page_cookie(self, headers: Mapping[str, str]) -> tuple[str, str]:
        """Return the name and value of the cookie that stands for the key on the page.

        A browser shares its cookies among the ports of a host, so the name has the port.
        """
        port = _url_part(f"//{headers.get('host', '')}", "port")
        return f"sdgraph_key_{port}", hmac.new(str(self.key).encode(), b"sdgraph page", "sha256").hexdigest()

    def _has_page_cookie(self, headers: Mapping[str, str]) -> bool:
        name, value = self.page_cookie(headers)
        return hmac.compare_digest(cookie_parser(headers.get("cookie", "")).get(name, "").encode(), value.encode())


def is_for_page(path: str) -> bool:
    return path.startswith("/page/")


def _presented_key(authorization: str) -> bytes:
    scheme, _, value = authorization.partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return b""
    return value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""


def _is_from_another_site(headers: Mapping[str, str]) -> bool:
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    return "origin" in headers and _url_part(headers["origin"], "netloc") != headers.get("host")


def _url_part(url: str, name: str) -> str:
    try:
        return str(getattr(urlsplit(url), name) or "")
    except ValueError:
        return ""
