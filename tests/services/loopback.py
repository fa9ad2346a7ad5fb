"""Small HTTP parts: a server around a function, and both ends of a webhook."""

import contextlib
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes


class Server:
    """`answer` takes a `Request` and returns status, headers and body, or None to hang up."""

    def __init__(self, answer):
        class Handler(BaseHTTPRequestHandler):
            def serve(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if reply := answer(Request(self.command, self.path, self.headers, body)):
                    status, headers, content = reply
                    self.send_response_only(status)
                    for name, value in {**headers, "Content-Length": len(content)}.items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    self.wfile.write(content)

            do_GET = do_POST = do_PATCH = serve

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Receiver(Server):
    """Accepts every request, and keeps it in `requests`."""

    def __init__(self):
        self.requests = []
        super().__init__(lambda request: self.requests.append(request) or (202, {}, b""))


@dataclass
class Delivery:
    url: str
    headers: dict
    body: bytes
    status: int | None = None  # 0: no answer


class Webhooks:
    """Delivers in the background, in order and once only, as GitHub never tries again."""

    def __init__(self):
        self.deliveries = []
        self.paused = False  # deliveries are only recorded, for a test to lose or to `deliver`
        self._sender = ThreadPoolExecutor(1)

    def send(self, url, headers, body):
        self.deliveries.append(delivery := Delivery(url, headers, body))
        if not self.paused:
            self._sender.submit(self.deliver, delivery)

    def deliver(self, delivery):
        """Now, perhaps for the second time. Returns the status."""
        try:
            # Loopback has no TLS, and loading the certificates would cost more than the request.
            with httpx.Client(verify=False, trust_env=False, timeout=10) as http:
                answer = http.post(delivery.url, headers=delivery.headers, content=delivery.body)
            delivery.status = answer.status_code
        except httpx.TransportError:
            delivery.status = 0
        return delivery.status

    def close(self):
        self._sender.shutdown(cancel_futures=True)


def free_port():
    """For a server that must come back on the same one. Below those that the kernel hands out."""
    for port in random.SystemRandom().sample(range(20_000, 32_000), 100):
        with socket.socket() as trial, contextlib.suppress(OSError):
            trial.bind(("127.0.0.1", port))
            return port
    raise OSError("found no free port")
