"""A certificate and a proxy, for connections that look like those to the real Feishu."""

import http.client
import select
import socket
import ssl
import subprocess

from stand_in import StandIn

HOST = "feishu.test"  # never resolved: only the proxy knows it


def make_certificate(folder, names=f"DNS:{HOST},IP:127.0.0.1"):
    """A server's context, and the file that makes a client trust it."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", "/CN=stand-in"]
    command += ["-addext", f"subjectAltName={names}", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, certificate


class Proxy(StandIn):
    """Takes every tunnel to one stand-in, and answers a plain request itself."""

    def __init__(self, target):
        super().__init__()
        self._target = target
        self.requests = []

    def respond(self, handler, raw):
        self.requests.append((handler.command, handler.path, handler.headers["Proxy-Authorization"]))
        if handler.command != "CONNECT":
            return handler.reply(200, {"code": 0})
        with socket.create_connection(self._target.server_address) as far:
            handler.wfile.write(b"HTTP/1.0 200 Connected\r\n\r\n")
            other = {far: handler.connection, handler.connection: far}
            while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                other[ready].sendall(data)
        return None


class Tunnel(StandIn):
    """An https reverse proxy in front of a port on loopback."""

    def __init__(self, tls, port):
        super().__init__(tls)
        self._port = port

    def respond(self, handler, raw):
        headers = {**handler.headers, "X-Forwarded-Proto": "https", "X-Forwarded-For": "127.0.0.1"}
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=30)
        connection.request(handler.command, handler.path, raw, headers)
        with connection.getresponse() as response:
            return handler.reply(response.status, response.read(), response.getheaders())
