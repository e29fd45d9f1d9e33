"""HTTP servers on loopback, for the length of a `with` block."""

import json
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: str
    headers: Message
    body: bytes

    def json(self):
        return json.loads(self.body)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = Request(self.command, url.path, url.query, self.headers, body)
        self.server.requests.append(request)
        status, headers, content = self.server.answer(request)
        if isinstance(content, (dict, list)):
            content = json.dumps(content).encode()
        if isinstance(content, bytes):
            headers, content = headers | {"content-length": len(content)}, [content]
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        for piece in content:
            self.wfile.write(piece)

    do_POST = do_PUT = do_DELETE = do_HEAD = do_GET


class Web(ThreadingHTTPServer):
    """`answer` turns a request into a status, headers, and JSON, bytes or pieces."""

    request_queue_size = 128

    def __init__(self, answer, handler=Handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.answer, self.requests = answer, []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
