"""Who may use the server: the holder of its key, or else any program, but no web page from another site."""

import hmac
import ipaddress
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from tpinfer.options import ServerOptions
from tpinfer.protocol.errors import ApiError
from tpinfer.server.exchange import error_response

#: For probes and scrapers, which have no key, and for the page, which asks for it.
OPEN_ROUTES = ("/health", "/metrics", "/")
OPEN_FOLDER = "/page/"


def guarded(app: ASGIApp, options: ServerOptions) -> ASGIApp:
    keys = [key.encode() for key in options.keys]
    origins = options.allowed_origins or ()

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["path"] not in OPEN_ROUTES and not scope["path"].startswith(OPEN_FOLDER):
            refusal = _without_key(scope, keys) if keys else _from_another_site(scope, options)
        await (error_response(refusal) if refusal else app)(scope, receive, send)

    return CORSMiddleware(checked, origins, allow_methods=["*"], allow_headers=["*"]) if origins else checked


def _without_key(scope: Scope, keys: list[bytes]) -> ApiError | None:
    scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
    matches = [hmac.compare_digest(given.strip().encode("latin-1"), key) for key in keys]
    if scheme.lower() == "bearer" and any(matches):
        return None
    return ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")


def _from_another_site(scope: Scope, options: ServerOptions) -> ApiError | None:
    """A site can also point its own name at this machine, so a browser must have used one of the machine's names."""
    headers = Headers(scope=scope)
    origin = headers.get("origin", "")
    host = headers.get("host", "")
    allowed = options.allowed_origins or ()
    if "*" in allowed or origin in allowed:
        return None
    if origin.startswith(("http://", "https://")) or origin == "null":  # an app's or an extension's is no site's
        is_allowed = origin.partition("://")[2] == host and _is_own_name(host, options)
    else:
        # A page's GET to what it takes for its own site has no Origin. Every browser names its user's languages.
        reads_uploads = scope["path"].startswith("/v1/files") and "accept-language" in headers
        is_allowed = not reads_uploads or _is_own_name(host, options)
    remedy = "Start the server with --api-key, or name the site in --allowed-origins."
    return None if is_allowed else ApiError(403, f"A page from another site may not use this server. {remedy}")


def _is_own_name(host: str, options: ServerOptions) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    with suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    is_allowed_site = host in (origin.partition("://")[2] for origin in options.allowed_origins or ())
    return is_allowed_site or name in ("localhost", socket.gethostname().lower(), options.host.lower())
