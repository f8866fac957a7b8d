"""moto's S3 server, failing one request in ten: by turns with a 503 and with a reset.

/faults counts them, and /fail-next?N has the next N requests fail too.
"""

import socket
import struct
import sys
import threading

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import run_simple

s3 = DomainDispatcherApplication(create_backend_app)
lock = threading.Lock()
requests = faults = due = 0


def flaky(environ, start_response):
    global requests, faults, due
    if environ["PATH_INFO"] == "/fail-next":
        due = int(environ["QUERY_STRING"])
    if environ["PATH_INFO"] in ("/faults", "/fail-next"):
        start_response("200 OK", [])
        return [str(faults).encode()]
    with lock:
        requests += 1
        fails, due = due > 0 or requests % 10 == 0, max(0, due - 1)
        number = faults = faults + fails
    if not fails:
        return s3(environ, start_response)
    if number % 2:
        start_response("503 Slow Down", [("Content-Type", "application/xml")])
        return [b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"]
    connection = environ["werkzeug.socket"]
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    socket.close(connection.detach())
    raise ConnectionResetError


run_simple("127.0.0.1", int(sys.argv[1]), flaky, threaded=True)
