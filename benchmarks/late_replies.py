"""A relay that holds each response back until the gateway has nothing left to do.

Codex and Hermes run a sub-agent in the background, and exit when their own turn ends. A scripted
model ends that turn at once, so the sub-agent's request would be abandoned and never counted.
"""

import select
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress

# An agent has sent its sub-agent's request after so long.
QUIET_SECONDS = 3


@contextmanager
def late_replies(gateway):
    """Yields the relay's URL."""

    def await_quiet():
        quiet_since = time.monotonic()
        while time.monotonic() - quiet_since < QUIET_SECONDS:
            time.sleep(0.1)
            models = gateway.http.get("/admin/status").json()["models"].values()
            if any(model["running"] or model["queued"] for model in models):
                quiet_since = time.monotonic()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            address = "127.0.0.1", gateway.http.base_url.port
            with socket.create_connection(address) as upstream, suppress(ConnectionError):
                other_end = {upstream: self.request, self.request: upstream}
                while data := (source := select.select(other_end, [], [])[0][0]).recv(65536):
                    if data.startswith(b"HTTP/1.1 200"):
                        await_quiet()
                    other_end[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
