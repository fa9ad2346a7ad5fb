"""The socket and the HTTP server, with or without the bot."""

import logging
import socket
from collections.abc import Sequence

import uvicorn
from starlette.applications import Starlette
from starlette.routing import BaseRoute

from testyard.bot.server.config import split_listen
from testyard.core.model.errors import UsageError
from testyard.dashboard.access import HOW_TO_OPEN, Access
from testyard.dashboard.app import Dashboard
from testyard.dashboard.board import Board

_READERS = {
    "local": "this machine alone",
    "token": "those who have the read token",
    "public": "anyone who can reach it",
}
_log = logging.getLogger(__name__)


def bind(listen: str) -> socket.socket:
    host, port = split_listen(listen)
    # With the protocol named, asyncio sends small answers without delay.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        fix = "Choose another address with --listen."
        raise UsageError(f"cannot listen on {listen}: {error.strerror}", fix) from None
    return listener


def application(board: Board, access: Access, routes: Sequence[BaseRoute]) -> Starlette:
    """The dashboard beside `routes`, which `access` does not guard."""
    dashboard = Dashboard(board, access)
    return Starlette(
        routes=[*routes, *dashboard.routes()], exception_handlers={404: dashboard.not_found}
    )


def listen(
    listener: socket.socket, board: Board, access: Access, routes: Sequence[BaseRoute]
) -> None:
    """Returns after SIGTERM or SIGINT."""
    app = application(board, access, routes)
    listener.listen(1024)
    host, port = listener.getsockname()[:2]
    _log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    if access.mode == "off":
        _log.warning("the dashboard is off, since this address is not loopback. %s", HOW_TO_OPEN)
    else:
        _log.info("the dashboard is open to %s", _READERS[access.mode])
    settings = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=5)
    uvicorn.Server(settings).run([listener])
