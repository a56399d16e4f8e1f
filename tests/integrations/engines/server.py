"""Starting an engine's server, and waiting for it on loopback."""

import json
import subprocess
import time
from http.client import HTTPConnection

HOST = "127.0.0.1"


def flags(options):
    for name, value in options.items():
        yield f"--{name.replace('_', '-')}"
        if isinstance(value, dict):
            yield json.dumps(value)
        elif value is not True:
            yield from map(str, value if isinstance(value, list) else [value])


def call(port, path, body=None):
    connection = HTTPConnection(HOST, port)
    method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
    connection.request(method, path, text, {"Content-Type": "application/json"})
    return connection.getresponse()


def is_ready(port):
    try:
        return call(port, "/health").status == 200
    except ConnectionError:
        return False


def start(command, options):
    server = subprocess.Popen([*command, *flags(options)])
    while not is_ready(options["port"]):
        assert server.poll() is None, "the server ended"
        time.sleep(0.5)
    return server
