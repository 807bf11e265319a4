"""Listening on a socket, and starting and stopping the server."""

import asyncio
import gc
import ipaddress
import os
import signal
import socket
import sys
import threading
from types import FrameType

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from bertjax.base.errors import BertjaxError
from bertjax.server.app import App
from bertjax.server.limits import SECONDS_TO_STOP
from bertjax.server.service import Service

_KEY = "BERTJAX_API_KEY"
_HEAD_BYTES = 2**16
_SECONDS_TO_READ = 30


def read_key(is_declined: bool = False) -> str | None:
    """Return the key that requests must carry, from the environment. `is_declined` is `--no-key`."""
    key = os.environ.get(_KEY)
    if key is not None and (not key or key != key.strip()):
        raise BertjaxError(f"{_KEY} is empty, or has white space at an end; set a key, or unset it")
    if key is not None and is_declined:
        raise BertjaxError(f"{_KEY} is set, and --no-key says that there is no key; drop one of the two")
    return key


def bind(host: str, port: int, may_be_wide: bool = False) -> socket.socket:
    """Open the socket. Call this before the model is loaded, so that a port that is taken is reported at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = str(socket.getaddrinfo(host or None, 0, family, flags=socket.AI_PASSIVE)[0][4][0])
        if not (may_be_wide or ipaddress.ip_address(address).is_loopback):
            remedy = f"set {_KEY} to ask for a key, or add --no-key if that is meant"
            raise BertjaxError(f"anyone who can reach {address} could use this server; {remedy}")
        listener = socket.create_server((address, port), family=family)
    except (OSError, OverflowError, UnicodeError) as error:
        raise BertjaxError(f"cannot listen on {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or an answer's body waits for its headers' ACK
    return listener


class _Protocol(HttpToolsProtocol):
    """HTTP with limits. httptools is quicker than h11, but keeps a request line, headers or trailers of any size."""

    _outside_body = 0
    _watch: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        self._outside_body += len(data)
        super().data_received(data)
        if self._outside_body > _HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the headers are larger than {_HEAD_BYTES} bytes")

    def on_body(self, body: bytes) -> None:
        self._outside_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._outside_body = 0
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reading()

    def _watch_reading(self, unread_before: int | None = None) -> None:
        """Drop a client that has stopped reading, as it would hold its answer in memory for ever."""
        if self._watch:
            self._watch.cancel()
        unread = self.transport.get_write_buffer_size()
        if unread == unread_before:
            self.transport.abort()
        elif unread:
            self._watch = self.loop.call_later(_SECONDS_TO_READ, self._watch_reading, unread)


class _Server(uvicorn.Server):
    """A server that stops in time. uvicorn's own limit would still wait for a compilation or a device that hangs."""

    def __init__(self, config: uvicorn.Config, seconds_to_stop: float) -> None:
        super().__init__(config)
        self._deadline = threading.Timer(seconds_to_stop, self._give_up)
        self._deadline.daemon = True
        self._was_told_to_stop = False

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            super().run(sockets)
        finally:
            self._deadline.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self._was_told_to_stop:
            self._was_told_to_stop = True
            self._deadline.start()
        super().handle_exit(sig, frame)

    def _give_up(self) -> None:
        try:
            waited = f"{self._deadline.interval:g} seconds (--shutdown-timeout)"
            print(f"stopping with work unfinished after {waited}", file=sys.stderr, flush=True)
        finally:
            os._exit(0)


def server_for(app: App, seconds_to_stop: float = SECONDS_TO_STOP) -> uvicorn.Server:
    """Return a server for the app, which exits at most so many seconds after it is told to stop."""
    config = uvicorn.Config(app, http=_Protocol, ws="none", log_level="warning", access_log=False)
    return _Server(config, seconds_to_stop)


def run(service: Service, listener: socket.socket, key: str | None, seconds_to_stop: float) -> None:
    """Serve until SIGTERM or Ctrl-C, and then take at most so many seconds to finish what was accepted."""
    host, port = listener.getsockname()[:2]
    if ":" in host:
        host = f"[{host}]"
    url = f"http://{host}:{port}"

    def when_ready() -> None:
        gc.freeze()  # or each full collection holds every request up, to look through all that compiling left
        print(f"ready at {url}", file=sys.stderr, flush=True)

    app = App(service, key, when_ready)
    print(f"compiling {len(app.batcher.shapes)} shapes; {url}/health says when they are ready", file=sys.stderr)
    server = server_for(app, seconds_to_stop)
    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again when it is done, which would kill us
    server.run([listener])
