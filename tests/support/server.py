"""A web server on loopback."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(respond):
    """`respond(path)` gives (status, headers, body), the body as bytes or an iterator. Yields (url, log)."""
    log = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            log.append((self.command, self.path))
            status, headers, body = respond(self.path)
            self.send_response(status)
            for name, value in (({"Content-Length": len(body)} if isinstance(body, bytes) else {}) | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            with suppress(ConnectionError):
                for chunk in () if self.command == "HEAD" else [body] if isinstance(body, bytes) else body:
                    self.wfile.write(chunk)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", log
        finally:
            server.shutdown()
