"""A viser server that answers only at a secret address, since every user of a machine can reach its loopback."""

import secrets
from collections.abc import Callable
from contextlib import redirect_stdout
from http import HTTPStatus
from io import StringIO
from typing import Any
from unittest.mock import patch

import viser
from websockets.asyncio.server import ServerConnection, serve
from websockets.http11 import Request, Response

from launcher import UserError

Handler = Callable[[ServerConnection, Request], Response | None]


def private_server(host: str, port: int, label: str) -> tuple[viser.ViserServer, str]:
    """Returns the server and its address. A cookie would not do: browsers send it to all ports of a host."""
    secret = secrets.token_urlsafe(24)

    def serve_privately(*arguments: Any, process_request: Handler, **options: Any) -> serve:
        return serve(*arguments, process_request=_only_under(secret, process_request), **options)

    # viser has no hook for requests. Its page opens its WebSocket under the path that it was loaded from.
    with patch("websockets.asyncio.server.serve", wraps=serve_privately) as guard, redirect_stdout(StringIO()):
        server = viser.ViserServer(host, port, label=label, verbose=False)
    if not guard.called:
        server.stop()
        raise UserError(f"With viser {viser.__version__}, other users could open the viewer. Install viser 1.1.1.")
    return server, f"http://{host}:{server.get_port()}/{secret}/"


def _only_under(secret: str, handle: Handler) -> Handler:
    def check(connection: ServerConnection, request: Request) -> Response | None:
        given, _, rest = request.path.removeprefix("/").partition("?")[0].partition("/")
        if not secrets.compare_digest(given.encode(errors="replace"), secret.encode()):
            return connection.respond(HTTPStatus.FORBIDDEN, "Open the whole address that the viewer has printed.\n")
        request.path = f"/{rest}"
        return handle(connection, request)

    return check
