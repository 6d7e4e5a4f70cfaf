"""A loopback TCP proxy that fails in the ways a network does."""

import contextlib
import socket
import threading
from dataclasses import dataclass, field

from sqlalchemy import make_url

from tests.support.processes import free_port

HOST = "127.0.0.1"


def _shut(*sockets):
    # Unlike close(), shutdown() wakes a thread that is blocked on the socket.
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


@dataclass(eq=False)
class _Link:
    client: socket.socket
    server: socket.socket = field(default_factory=socket.socket)
    severed: bool = False
    muted: bool = False  # the server's next answer is withheld and ends the link

    def sever(self):
        self.severed = True
        _shut(self.client, self.server)


@dataclass
class _Drop:
    pattern: bytes
    deliver: bool
    after: bytes | None
    primed: set = field(default_factory=set)
    done: threading.Event = field(default_factory=threading.Event)


class Proxy:
    """Listens on `.port` from the moment it is made and forwards to the loopback port `target`."""

    def __init__(self, target):
        self.target = target
        self.port = free_port()
        self.rewrite = lambda answer: answer  # Set it to change what the server sends.
        self._state = threading.Condition()
        self._links = set()
        self._listener = None
        self._holding = False
        self._drop = None
        self.restore()

    def url_for(self, url):
        """Return `url` by way of the proxy, unencrypted so that `drop_on` can read the statements."""
        url = make_url(url).set(host=HOST, port=self.port)
        if url.drivername.endswith("+pymysql"):
            url = url.update_query_dict({"ssl_disabled": "true"})
        return url.render_as_string(hide_password=False)

    def cut(self):
        """Close every connection and refuse new ones."""
        with self._state:
            if self._listener:
                _shut(self._listener)
                self._listener = None
            for link in self._links:
                link.sever()
            self._state.notify_all()

    def blackhole(self):
        """Accept connections but pass nothing, not even a close, until `restore()`.

        The kernel still acknowledges what is sent, so TCP's own timeouts do not fire.
        """
        with self._state:
            self._holding = True
            self._listen()

    def restore(self):
        """Work again. What a black hole held back now arrives, as it would by retransmission."""
        with self._state:
            self._holding = False
            self._listen()
            self._state.notify_all()

    def drop_on(self, pattern, *, deliver, after=None):
        """End, once, the connection whose client sends `pattern`; return an `Event` that is set then.

        With `deliver` the server acts on the packet but the client never hears; without, the packet is lost.
        With `after`, only a connection that sends those bytes first, from now on, is ended.
        Mind that b"COMMIT" also occurs in "SET AUTOCOMMIT" and "READ COMMITTED".
        """
        with self._state:
            self._drop = _Drop(pattern, deliver, after)
            return self._drop.done

    def close(self):
        self.cut()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _listen(self):
        if self._listener is None:
            self._listener = socket.create_server((HOST, self.port), backlog=128)
            threading.Thread(target=self._accept, args=[self._listener], daemon=True).start()

    def _accept(self, listener):
        with listener, contextlib.suppress(OSError):
            while True:
                link = _Link(listener.accept()[0])
                with self._state:
                    self._links.add(link)
                    if self._listener is not listener:
                        link.sever()
                threading.Thread(target=self._serve, args=[link], daemon=True).start()

    def _serve(self, link):
        with link.client, link.server:
            with contextlib.suppress(OSError):
                if self._passable(link):
                    link.server.connect((HOST, self.target))
                    for each in (link.client, link.server):
                        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    answers = threading.Thread(target=self._pass_answers, args=[link], daemon=True)
                    answers.start()
                    self._pass_requests(link)
                    answers.join()
            with self._state:
                self._links.discard(link)

    def _pass_requests(self, link):
        with contextlib.suppress(OSError):
            while (packet := link.client.recv(65536)) and self._passable(link):
                if drop := self._take_drop(link, packet):
                    drop.done.set()
                    if not drop.deliver:
                        break
                    # The server's side stays open until it answers, or it might abandon the statement.
                    link.muted = True
                    link.server.sendall(packet)
                    _shut(link.client)
                    return
                link.server.sendall(packet)
        self._passable(link)
        link.sever()

    def _pass_answers(self, link):
        with contextlib.suppress(OSError):
            while (packet := link.server.recv(65536)) and self._passable(link) and not link.muted:
                link.client.sendall(self.rewrite(packet))
        self._passable(link)
        link.sever()

    def _passable(self, link):
        """Wait out a black hole and say whether the link still stands."""
        with self._state:
            self._state.wait_for(lambda: link.severed or not self._holding)
            return not link.severed

    def _take_drop(self, link, packet):
        with self._state:
            drop = self._drop
            if drop is None:
                return None
            if drop.pattern in packet and (drop.after is None or link in drop.primed):
                self._drop = None
                return drop
            if drop.after is not None and drop.after in packet:
                drop.primed.add(link)
            return None
