"""Listens on an address, and runs the service until a signal stops it."""

import errno
import logging
import os
import socket
from collections.abc import Iterable
from ipaddress import ip_address

import uvicorn

from fastk.errors import UserError
from fastk.runtime.service.access import MIN_TOKEN_LENGTH, TOKEN_VARIABLE, AccessPolicy
from fastk.runtime.service.app import Service, build_app
from fastk.runtime.service.monitoring import REQUEST_LOGGER

DEFAULT_PORTS = range(7860, 7960)
SHUTDOWN_TIMEOUT_SECONDS = 60  # for the requests under way, after SIGTERM


class Server:
    """Binds its port immediately, so that an error is reported before a model is loaded."""

    def __init__(self, host: str, port: int | None, allowed_origins: Iterable[str] = ()) -> None:
        if port is not None and not 0 <= port < 2**16:
            raise UserError(f"--port is from 0 to 65535, not {port}.")
        try:
            addresses = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise UserError(f"--host '{host}' is no address of this machine: {error}") from None
        family, *_, (address, *_) = min(addresses)  # IPv4 first
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if (token or not ip_address(address).is_loopback) and len(token) < MIN_TOKEN_LENGTH:
            raise UserError(
                f"On {host}, the service needs a token of at least {MIN_TOKEN_LENGTH} characters "
                f"in the variable {TOKEN_VARIABLE}. For example: "
                f"export {TOKEN_VARIABLE}=$(openssl rand -hex 16)"
            )
        self._access = AccessPolicy(token, host, allowed_origins)
        # asyncio sets TCP_NODELAY only if the socket names its protocol.
        self._socket = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        for candidate_port in (ports := DEFAULT_PORTS if port is None else [port]):
            try:
                self._socket.bind((address, candidate_port))
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE or candidate_port == ports[-1]:
                    self._socket.close()
                    raise UserError(
                        f"Cannot listen on port {candidate_port} of {host}: {error.strerror}. "
                        "Choose another --port or --host."
                    ) from None
        self._socket.listen()
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"

    def run_service(self, service: Service) -> None:
        logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # it quotes bad uploads
        REQUEST_LOGGER.handlers, REQUEST_LOGGER.propagate = [logging.StreamHandler()], False
        REQUEST_LOGGER.setLevel(logging.INFO)
        config = uvicorn.Config(
            build_app(service, self._access),
            log_level="warning",
            access_log=False,
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        uvicorn.Server(config).run([self._socket])
