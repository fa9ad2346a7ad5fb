"""Streamed completions over HTTP, for both ends."""

import http.client
import http.server
import json
from contextlib import closing, suppress


def complete(address, prompt, max_tokens):
    """Yields each token as it arrives. Raises if the stream is cut short."""
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        body = json.dumps({"prompt": prompt, "max_tokens": max_tokens})
        connection.request("POST", "/v1/completions", body)
        for line in connection.getresponse():
            if line == b"data: [DONE]\n":
                return
            if line.startswith(b"data: "):
                yield json.loads(line[6:])["text"]
    raise ConnectionError(f"{address} ended its answer too soon")


def serve(host, port, generate):
    """`generate(prompt, max_tokens)` yields tokens."""

    class Handler(http.server.BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_GET(self):
            self.send_response(200 if self.path == "/health" else 404)
            self.end_headers()

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for token in generate(**request):
                self.wfile.write(f"data: {json.dumps({'text': token})}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server((host, port), Handler) as server, suppress(KeyboardInterrupt):
        server.serve_forever()
