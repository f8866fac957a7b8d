"""Hands a program over to the fork server. Python imports this file at its start, from PYTHONPATH."""

import json
import os
import signal
import socket
import sys

MODULES = ("sweeper", "mlflow", "uvicorn")
# Ray's two agents are not among these, since they end if their parent is not the raylet.
SCRIPTS = (
    "setup_worker.py",
    "default_worker.py",
    "monitor.py",
    "log_monitor.py",
    "dashboard.py",
    "load_export.py",
)


def run_in_fork(arguments):
    """Stand in for the fork: pass signals on to it, and exit as it does."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ["SWEEPER_TEST_FORK_SERVER"])
    socket.send_fds(connection, [b"."], [0, 1, 2])
    request = {"arguments": arguments, "env": dict(os.environ), "cwd": os.getcwd(), "path": sys.path}  # noqa: PTH109
    connection.sendall(json.dumps(request).encode() + b"\n")
    answers = connection.makefile()
    pid = int(answers.readline())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: os.kill(pid, received))
    os._exit(int(answers.readline() or 1))


match sys.orig_argv[1:]:
    case ["-m", module, *rest] if module in MODULES:
        run_in_fork(["-m", module, *rest])
    case ["-u", script, *rest] | [script, *rest] if script.rpartition("/")[2] in SCRIPTS:
        run_in_fork([script, *rest])
