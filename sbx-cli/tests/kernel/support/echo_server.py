"""Answers with the request as it saw it. Also /events (SSE) and /socket (an upgrade, then echo)."""

import json
import os
import socketserver
import time
from http.server import BaseHTTPRequestHandler


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def body(self):
        if "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def events(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
        self.wfile.write(b"data: first\n\n")
        while not os.path.exists("go"):
            time.sleep(0.02)
        self.wfile.write(b"data: second\n\n")

    def socket(self):
        self.wfile.write(b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\n")
        self.wfile.write(f"upgrade: {self.headers['upgrade']}\r\n\r\n".encode())
        while data := self.rfile.read1():
            self.wfile.write(data.upper())

    def do_GET(self):
        if self.path in ("/events", "/socket"):
            self.close_connection = True
            return getattr(self, self.path[1:])()
        headers = {name.lower(): value for name, value in self.headers.items()}
        seen = {"path": self.path, "headers": headers, "body": self.body().decode()}
        answer = json.dumps(seen).encode()
        head = f"HTTP/1.1 200 OK\r\ncontent-length: {len(answer)}\r\n\r\n"
        self.wfile.write(head.encode() + answer)

    do_POST = do_GET


if directory := os.environ.get("SBX_PROXY_DIR"):
    server = socketserver.ThreadingUnixStreamServer(f"{directory}/8080.sock", Handler)
else:
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 8080), Handler)
server.serve_forever()
