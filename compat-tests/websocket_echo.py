"""Serves port 8080 in a sandbox: a page with the request's headers, and a WebSocket that shouts."""

import base64
import hashlib
import os
import socketserver
from http.server import BaseHTTPRequestHandler

GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.close_connection = True
        if not (key := self.headers["sec-websocket-key"]):
            self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{self.path}\n{self.headers}".encode())
            return
        self.send_response(101)
        self.send_header("upgrade", "websocket")
        self.send_header("connection", "upgrade")
        proof = base64.b64encode(hashlib.sha1((key + GUID).encode()).digest())
        self.send_header("sec-websocket-accept", proof.decode())
        self.end_headers()
        while (head := self.rfile.read(6)) and head[0] == 0x81:
            masked = self.rfile.read(head[1] & 0x7F)
            text = bytes(byte ^ head[2 + index % 4] for index, byte in enumerate(masked))
            self.wfile.write(bytes([0x81, len(text)]) + text.upper())
        self.wfile.write(b"\x88\x00")


if directory := os.environ.get("SBX_PROXY_DIR"):
    server = socketserver.ThreadingUnixStreamServer(f"{directory}/8080.sock", Handler)
else:
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 8080), Handler)
server.serve_forever()
