"""A web server whose every reply a test decides."""

import io
import socket
import threading
import time
import uuid
from collections import Counter, namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer

import numpy as np
from PIL import Image


def png(seed, size=(8, 8), mode="RGB"):
    pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, "PNG")
    return file.getvalue()


Request = namedtuple("Request", "at path headers client_port")


def replies(*statuses, **headers):
    """Return a page that answers with each status in turn, and with the last one from then on."""
    left = list(statuses)
    return lambda handler: handler.reply(left.pop(0) if left[1:] else left[0], b"body", **headers)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.hits[self.path] += 1
        self.server.requests.append(Request(time.monotonic(), self.path, self.headers, self.client_address[1]))
        page = self.server.pages.get(self.path, lambda handler: handler.reply(404))
        page(self) if callable(page) else self.send_file(page)

    def do_POST(self):
        self.do_GET()

    def send_file(self, content, cut_at=None, **headers):
        """Send the file, or the range that was asked for. With `cut_at`, break the connection at that byte."""
        status, span = 200, range(len(content))
        if self.server.knows_ranges and (asked := self.headers["Range"]):
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            status, span = 206, span[first : last + 1]
            headers["Content_Range"] = f"bytes {first}-{span.stop - 1}/{len(content)}"
        self.close_connection = cut_at in span if cut_at else False
        body = content[span.start : cut_at if self.close_connection else span.stop]
        self.reply(status, body, Content_Length=len(span), **headers)

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)
        self.server.bytes_sent += len(body)

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    request_queue_size = 256
    knows_ranges = True
    bytes_sent = 0

    def __init__(self, address="127.0.0.1"):
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__((address, 0), _Handler)
        self.root = f"http://{f'[{address}]' if ':' in address else address}:{self.server_port}"
        self.pages = {}
        self.hits = Counter()
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def server_bind(self):
        TCPServer.server_bind(self)  # HTTPServer would ask DNS for the address's name
        self.server_port = self.server_address[1]

    def handle_error(self, *_):
        pass  # clients that hang up are part of the tests

    def add(self, name, page):
        """Add a page, which is bytes or a function of the request's handler, and return its URL."""
        path = f"/{uuid.uuid4().hex}/{name}"
        self.pages[path] = page
        return self.root + path

    def requests_for(self, *urls):
        paths = {url.removeprefix(self.root) for url in urls}
        return [request for request in self.requests if request.path in paths]

    def hits_on(self, url):
        return self.hits[url.removeprefix(self.root)]
