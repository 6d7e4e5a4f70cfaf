"""Redis and Memcached."""

import socket

from tests.support.servers.base import Server, find_program


class Redis(Server):
    name = "redis"

    @property
    def url(self):
        return f"redis://{self.host}:{self.port}/0"

    def _find(self):
        return find_program("redis-server", "Debian's redis-server")

    def _command(self):
        light = ["--save", "", "--appendonly", "yes", "--appendfsync", "no"]
        return [self.program, "--bind", self.host, "--port", self.port, *([] if self.durable else light)]

    def _ready(self):
        # It listens while it is still loading its data.
        try:
            with socket.create_connection((self.host, self.port), timeout=5) as client:
                client.sendall(b"PING\r\n")
                return client.recv(64).startswith((b"+PONG", b"-NOAUTH"))
        except OSError:
            return False


class Memcached(Server):
    """Comes back empty from a restart."""

    name = "memcached"
    refuses_root = True

    @property
    def url(self):
        return f"memcached://{self.host}:{self.port}"

    def _find(self):
        return find_program("memcached", "Debian's memcached")

    def _command(self):
        return [self.program, f"--listen={self.host}", f"--port={self.port}", "--udp-port=0", "--threads=2"]
