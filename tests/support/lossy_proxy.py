"""Stands between a replica and Redis, and loses replies to commands that Redis has run."""

import contextlib
import re
import select
import socket
import socketserver
import threading


class LossyProxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, redis_port):
        super().__init__(("127.0.0.1", 0), None)
        self.url = f"redis://127.0.0.1:{self.server_address[1]}"
        self._redis_port = redis_port
        self._is_silent = False
        self.lose("", [])

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def lose(self, marker, pattern):
        """For each batch of commands that matches the regex `marker`, `pattern` says if its reply is lost."""
        self._marker, self._pattern, self.lost = re.compile(marker.encode()), iter(pattern), 0

    @contextlib.contextmanager
    def silent(self):
        """Commands vanish, and no connection is reset."""
        self._is_silent = True
        try:
            yield
        finally:
            self._is_silent = False

    def finish_request(self, replica, _):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._redis_port)) as redis:
            is_doomed = has_gap = False
            while True:
                for source in select.select([replica, redis], [], [])[0]:
                    if not (data := source.recv(2**16)):
                        return
                    if has_gap := has_gap or self._is_silent:
                        continue
                    if source is redis and is_doomed:
                        self.lost += 1
                        return
                    if source is replica and not is_doomed and self._marker.search(data):
                        is_doomed = next(self._pattern, False)
                    (redis if source is replica else replica).sendall(data)
