"""examples/serve.py under a forking server, on loopback."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def begin(address, body):
    """Sends a request but for its body, and so occupies a worker."""
    connection = HTTPConnection(*address)
    connection.putrequest("POST", "/")
    connection.putheader("Content-Length", str(len(body)))
    connection.endheaders()

    def finish():
        connection.send(body.encode())
        with connection.getresponse() as response:
            return response.status, json.load(response), int(response.headers["X-Worker"])

    return finish


def check_answers(address):
    def ask(pairs):
        status, content, worker = begin(address, json.dumps({"points": [[0.1, 0.2], [1.5, -1.0]] * pairs}))()
        assert (status, [round(chance) for chance in content["inside"]]) == (200, [1, 0] * pairs)
        return worker

    # While one worker waits for a body, the other answers.
    held = begin(address, '{"points": [[0, 0]]}')
    workers = {ask(1), held()[2]}
    assert len(workers) == 2
    with ThreadPoolExecutor(4) as clients:
        assert set(clients.map(ask, range(1, 1000, 25))) <= workers
    for body in ("", "[1]", '{"points": [1, 2, 3]}', '{"points": [["a", "b"]]}', '{"x": 1}'):
        status, content, _ = begin(address, body)()
        assert (status, list(content)) == (400, ["error"])


def test_two_preloaded_workers_answer_and_end_well():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, descriptor = listener.getsockname(), listener.fileno()
        options = ["--preload", "--workers", "2", "--pythonpath", EXAMPLES, "--bind", f"fd://{descriptor}"]
        command = [sys.executable, "-m", "gunicorn", *options, "--log-level", "warning", "serve:application()"]
        # It keeps a control socket in one of these.
        folders = dict.fromkeys(("HOME", "XDG_RUNTIME_DIR"), os.getcwd())
        server = subprocess.Popen(command, env=os.environ | folders, pass_fds=[descriptor])
    try:
        check_answers(address)
    finally:
        server.terminate()
    assert server.wait() == 0
