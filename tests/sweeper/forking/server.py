"""The fork server. It runs until its standard input closes, and kills a fork whose client has gone."""

import ctypes
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

LIBRARIES = """
    ray.data ray.train.torch ray.tune.integration.ray_train ray.util.state
    peft deepspeed transformers.models.llava.modeling_llava transformers.models.llava.processing_llava
    transformers.models.auto.processing_auto transformers.models.auto.image_processing_auto
    deepspeed.runtime.zero.muon.muon_optimizer ray.dag ray.dashboard.optional_deps pydantic.v1
    nameparser phonenumbers rapidfuzz pillow_heif
    mlflow.store.tracking.sqlalchemy_store optuna scipy.stats faker
    matplotlib.figure matplotlib.backends.backend_agg matplotlib.backends.backend_pdf fontTools.subset
""".split()


def serve(address):
    """Serve clients. Only a fork returns, with its client's request and standard streams."""
    listener = socket.create_server(address, family=socket.AF_UNIX)
    print("ready", flush=True)
    forks = {}  # from a client's connection to the pid of its fork
    while True:
        readable = select.select([sys.stdin, listener, *forks], [], [], 0.05)[0]
        for client, pid in list(forks.items()):
            ending = client in readable or sys.stdin in readable
            if ending:
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, 0 if ending else os.WNOHANG)
            if ended:
                tell(client, os.waitstatus_to_exitcode(status))
                client.close()
                del forks[client]
        if sys.stdin in readable:
            os._exit(0)
        if listener in readable:
            client = listener.accept()[0]
            streams = socket.recv_fds(client, 1, 3)[1]
            with client.makefile() as lines:
                request = lines.readline()
            forks[client] = os.fork()
            if forks[client] == 0:
                for connection in (listener, *forks):
                    connection.close()
                return json.loads(request), streams
            tell(client, forks[client])
            for stream in streams:
                os.close(stream)


def tell(client, number):
    with suppress(OSError):  # the client may have been killed
        client.sendall(b"%d\n" % number)


def take_over(request, streams):
    """Give this process the client's streams, environment, working folder and import path."""
    os.setpgid(0, 0)  # Ray kills the whole process group of a worker
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # Tests find their processes by a mark in /proc/PID/environ, which shows only the strings from the start.
    libc = ctypes.CDLL(None)
    libc.getenv.restype = ctypes.c_void_p
    mark = request["env"].get("SWEEPER_TEST", "").encode().ljust(32)
    ctypes.memmove(libc.getenv(b"SWEEPER_TEST"), mark, 32)
    os.environ.clear()
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    sys.path[:] = request["path"] + [entry for entry in sys.path if entry not in request["path"]]


def run(arguments):
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for library in LIBRARIES:
        importlib.import_module(library)
    gc.freeze()  # a collection would make each fork copy every page
    gc.enable()
    request, streams = serve(sys.argv[1])
    take_over(request, streams)
    run(request["arguments"])
