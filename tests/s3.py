"""An S3 server on 127.0.0.1 that keeps a log of its requests."""

import contextlib
import logging
import os
import re
import threading
from dataclasses import dataclass, field


def environment(endpoint):
    """Settings under which no process looks for another host, or for anyone's credentials."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    access_key: str


@dataclass
class Server:
    """Writes to a path that starts with one of ``read_only`` are denied."""

    endpoint: str
    requests: list[Request] = field(default_factory=list)
    read_only: list[str] = field(default_factory=list)


@contextlib.contextmanager
def serving(listener):
    """Run moto's S3 on a bound socket, in a thread."""
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    host, port = listener.getsockname()
    server, s3 = Server(f"http://{host}:{port}"), create_backend_app("s3")

    def application(environ, start_response):
        signer = re.search(r"Credential=([^/]*)", environ.get("HTTP_AUTHORIZATION", ""))
        request = Request(environ["REQUEST_METHOD"], environ["PATH_INFO"], signer and signer[1])
        server.requests.append(request)
        if request.method in ("GET", "HEAD") or not request.path.startswith((*server.read_only,)):
            return s3(environ, start_response)
        start_response("403 Forbidden", [("Content-Type", "application/xml")])
        return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    listener.listen(128)
    http = make_server(host, port, application, threaded=True, fd=listener.fileno())
    threading.Thread(target=http.serve_forever, daemon=True).start()
    try:
        yield server
    finally:
        http.shutdown()
        http.server_close()
