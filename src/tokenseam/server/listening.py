"""Opens the server's socket and runs uvicorn on it."""

import signal
import socket
import ssl
from types import FrameType
from typing import NamedTuple

import uvicorn

from tokenseam.errors import TokenseamError
from tokenseam.pipeline import Pipeline
from tokenseam.server.app import create_app
from tokenseam.server.request_log import RequestLog
from tokenseam.server.service import ServerSettings

# Longer than clients and proxies keep an idle connection, so that none sends a request into one that is closing.
_KEEP_ALIVE_SECONDS = 120


class TlsFiles(NamedTuple):
    certificate: str
    key: str | None
    """None where the certificate's file holds it too."""

    def check(self) -> None:
        """uvicorn reads the files only once the model is loaded, and would ask on the terminal for a password."""
        names = " and ".join(filter(None, self))

        def refuse_password() -> str:
            raise TokenseamError(f"the key in {self.key or self.certificate} has a password: give one without")

        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, self.key, refuse_password)
        except OSError as error:
            raise TokenseamError(
                f"cannot use {names} for TLS ({error.strerror}): give a certificate as --ssl-certfile and its key as "
                "--ssl-keyfile, both in PEM format"
            ) from error


def bind(host: str, port: int) -> socket.socket:
    """Take the address without yet listening, so that a taken port is reported before a model is loaded."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # asyncio turns Nagle's algorithm off only where the protocol is named.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise TokenseamError(f"cannot listen on {host} port {port} ({error}): pick another --host or --port") from error
    return listener


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def create_server(pipeline: Pipeline, settings: ServerSettings, tls: TlsFiles | None = None) -> uvicorn.Server:
    config = uvicorn.Config(
        # Outside the app's own middleware, so that it also sees the replies to failures and to preflight requests.
        RequestLog(create_app(pipeline, settings)),
        lifespan="on",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        ssl_certfile=tls.certificate if tls else None,
        ssl_keyfile=tls.key if tls else None,
    )
    return uvicorn.Server(config)


def drain_on_signals(server: uvicorn.Server) -> None:
    """Make SIGINT and SIGTERM finish the open requests and exit with 0. uvicorn's handler would raise them again."""

    def drain(sig: int, frame: FrameType | None) -> None:
        server.should_exit = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    server.handle_exit = drain  # type: ignore[method-assign]
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, drain)
