"""A loopback proxy that can stall, delay, or drop a reply."""

import socket
import threading
import time
from contextlib import suppress


class Proxy:
    def __init__(self, port, delay=0):
        self.target = port
        self.delay = delay
        self.flowing = threading.Event()
        self.flowing.set()
        # The reply to the next request for which this gives True is dropped, with its connection.
        self.drop_reply_to = None
        self.dropped = 0
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def url_for(self, url):
        return url.replace(f":{self.target}", f":{self.port}")

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    self._connect(near)
                except OSError:
                    _hang_up(near)

    def _connect(self, near):
        far = socket.create_connection(("127.0.0.1", self.target))
        for each in near, far:
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Only now, as a cut may close them at once.
        self._sockets.extend((near, far))
        doomed = threading.Event()
        for source, sink in (near, far), (far, near):
            threading.Thread(target=self._pump, args=[source, sink, source is near, doomed], daemon=True).start()

    def _pump(self, source, sink, is_request, doomed):
        with suppress(OSError):
            while data := source.recv(2**18):
                self.flowing.wait()
                if is_request and (wanted := self.drop_reply_to) and wanted(data):
                    self.drop_reply_to = None
                    doomed.set()
                elif not is_request and doomed.is_set():
                    self.dropped += 1
                    break
                if is_request and self.delay:
                    time.sleep(self.delay)
                sink.sendall(data)
        _hang_up(source, sink)

    def cut(self):
        """Drop every connection."""
        sockets, self._sockets = self._sockets, []
        _hang_up(*sockets)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self.cut()
        self.flowing.set()


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
