"""Who may use the service."""

import hmac
import re
from base64 import b64decode
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

from fastk.errors import UserError

TOKEN_VARIABLE = "FASTK_TOKEN"
MIN_TOKEN_LENGTH = 16
CHALLENGE_HEADERS = {
    "WWW-Authenticate": 'Basic realm="fastk", charset="UTF-8"'
}  # a browser then asks
PROXY_HEADERS = (
    *("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-prefix"),
    *("x-forwarded-proto", "x-forwarded-server", "x-real-ip", "cf-connecting-ip"),
)
ORIGIN = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?:[a-z0-9_.-]+|\[[0-9a-f:]+\])(?::\d{1,5})?")
DEFAULT_PORT_SUFFIXES = {"http": ":80", "https": ":443"}


def _normalize_origin(text: str) -> str:
    """Returns the origin as a browser writes it in the Origin header."""
    if not (match := ORIGIN.fullmatch(text.lower().removesuffix("/"))):
        raise UserError(
            f"--allow-origin is {text!r}; expected a scheme and a host in ASCII with no path or "
            "wildcard, such as https://app.example.com. Repeat the option for each origin."
        )
    return match[0].removesuffix(DEFAULT_PORT_SUFFIXES.get(match["scheme"], ""))


def _extract_token(request: Request) -> bytes:
    """A bearer token, or the password of a browser's login."""
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    with suppress(ValueError):
        if scheme.lower() == "basic":
            return b64decode(value).partition(b":")[2]
    return value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""


def _is_from_another_site(request: Request) -> bool:
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    # Over plain HTTP a browser omits that header, and a proxy may have rewritten Host. Another
    # site's page cannot add a custom header, since its CORS preflight fails.
    if "x-requested-with" in request.headers:
        return False
    origin = request.headers.get("origin")
    return bool(origin) and str(origin).partition("://")[2] != request.headers.get("host")


def _is_forwarded(request: Request) -> bool:
    """By default nginx adds no header, but forwards with HTTP/1.0."""
    has_proxy_header = any(name in request.headers for name in PROXY_HEADERS)
    return has_proxy_header or request.scope["http_version"] == "1.0"


def _parse_host_name(request: Request) -> str | None:
    with suppress(ValueError):
        return urlsplit(f"//{request.headers.get('host', '')}").hostname
    return None


class AccessPolicy:
    """A FastAPI dependency, which refuses a request before its body is read.

    Args:
        token: If there is one, every request needs it.
        host: The name that the service listens on.
        allowed_origins: The other sites whose pages may call the service. They need the token too.
    """

    def __init__(self, token: str | None, host: str, allowed_origins: Iterable[str] = ()) -> None:
        self._token, self._allowed_hosts = token, {"localhost", "127.0.0.1", "::1", host.lower()}
        self.allowed_origins = frozenset(map(_normalize_origin, allowed_origins))

    async def __call__(self, request: Request) -> None:
        if self._token:
            if not hmac.compare_digest(_extract_token(request), self._token.encode()):
                raise HTTPException(
                    401, "Send the token: 'Authorization: Bearer ...'.", CHALLENGE_HEADERS
                )
        elif (
            _parse_host_name(request) not in self._allowed_hosts
        ):  # a site can point its own name at loopback
            raise HTTPException(
                403, f"Call it as localhost, or set {TOKEN_VARIABLE} for other names."
            )
        elif _is_forwarded(request):
            raise HTTPException(
                403, f"A request through a proxy needs a token. Set {TOKEN_VARIABLE}."
            )
        await self.require_allowed_origin(request)

    async def require_allowed_origin(self, request: Request) -> None:
        """Refuses a page of a site that is neither the service's own nor in `allowed_origins`."""
        if request.method == "GET" or request.headers.get("origin") in self.allowed_origins:
            return
        if _is_from_another_site(request):
            raise HTTPException(
                403,
                "Pages of other sites may not use this service, unless --allow-origin names them.",
            )
