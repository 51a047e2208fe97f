"""Serves an ONNX model over HTTP, from several processes that share one copy of its weights.

pip install gunicorn
gunicorn --preload --workers 2 --pythonpath examples 'serve:application()'
curl localhost:8000 --data '{"points": [[0.1, 0.2], [1.5, -1.0]]}'

That model, which is trained as the server starts, gives the chance that each point lies in the unit circle.
`'serve:application("model.onnx")'` serves one of your own. A request has its inputs by name, and so has the answer.
"""

import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import numpy as np

import pelton as pt
from pelton import nn

MOST_REQUEST_BYTES = 16 << 20


def circle_model() -> bytes:
    pt.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 128), nn.GELU(), nn.Linear(128, 1), nn.Flatten(0))
    optimizer = pt.optim.Adam(model.parameters(), lr=0.05)

    @pt.jit
    def step() -> None:
        points = pt.randn(512, 2)
        is_inside = (points * points).sum(1) < 1
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(points), is_inside.float()).backward()
        optimizer.step()

    for _ in range(60):
        step()
    with tempfile.TemporaryDirectory() as folder:
        path, sizes = Path(folder, "circle.onnx"), {"points": {0: "batch"}}
        model.eval()
        pt.onnx.export(
            lambda points: model(points).sigmoid(), (pt.zeros((2, 2)),), path, dynamic=sizes, output_names=["inside"]
        )
        return path.read_bytes()


def warm_up(session: pt.onnx.InferenceSession) -> None:
    """Compiles the model and packs its weights, on behalf of all workers."""
    shapes = {port.name: [size if isinstance(size, int) else 2 for size in port.shape] for port in session.get_inputs()}
    session.run(None, {name: np.ones(shape, int).tolist() for name, shape in shapes.items()})


def application(path: str | None = None, workers: int = 2) -> WSGIApplication:
    """With `--preload`, gunicorn calls this once, and then forks its workers."""
    options = pt.onnx.SessionOptions(intra_op_num_threads=max(1, pt.get_num_threads() // workers))
    session = pt.onnx.InferenceSession(path or circle_model(), options)
    names = [port.name for port in session.get_outputs()]
    warm_up(session)

    def answer(request: WSGIEnvironment) -> tuple[str, dict[str, Any]]:
        length = int(request.get("CONTENT_LENGTH") or 0)
        if length > MOST_REQUEST_BYTES:
            return "413 Content Too Large", {"error": f"a request has at most {MOST_REQUEST_BYTES} bytes"}
        try:
            outputs = session.run(names, json.loads(request["wsgi.input"].read(length)))
        except (json.JSONDecodeError, UnicodeDecodeError, pt.Error) as error:
            return "400 Bad Request", {"error": str(error)}
        return "200 OK", {name: np.asarray(output).tolist() for name, output in zip(names, outputs, strict=True)}

    def respond(request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        status, content = answer(request)
        start_response(status, [("Content-Type", "application/json"), ("X-Worker", str(os.getpid()))])
        return [json.dumps(content).encode() + b"\n"]

    return respond
