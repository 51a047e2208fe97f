"""Fills fuzz/corpus with valid inputs for each target, made from the tests' own cases."""

import contextlib
import hashlib
import importlib.util
import os
import re
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from onnx.backend.test.loader import load_model_tests

import onnx

FUZZ = Path(__file__).parent
TESTS = FUZZ.parent / "tests"
sys.path.append(str(TESTS))

import pelton as pt  # noqa: E402
from conformance.harness import Trial  # noqa: E402
from conformance.table import CASES  # noqa: E402
from twins import Learner, batch  # noqa: E402

LARGEST_BYTES = 4096


def with_inputs(model, inputs):
    """Integers become initializers, so that the fuzzer changes axes, shapes and indices too."""
    for port, value in zip(model.graph.input, inputs, strict=False):
        if isinstance(value, np.ndarray | np.generic):
            tensor = onnx.numpy_helper.from_array(np.asarray(value), port.name)
            port.CopyFrom(onnx.helper.make_tensor_value_info(port.name, tensor.data_type, value.shape))
            if value.size <= (256 if value.dtype.kind in "iu" else 8):
                model.graph.initializer.append(tensor)
    return model.SerializeToString()


def node_cases():
    with warnings.catch_warnings(action="ignore"):
        return [with_inputs(case.model, case.data_sets[0][0]) for case in load_model_tests(kind="node")]


def microsoft_cases():
    """The models that the tests would compare with ONNX Runtime, if that is installed."""
    if not importlib.util.find_spec("onnxruntime"):
        print("without onnxruntime, there are no seeds of the com.microsoft operators")
        return []
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    oracle, models = importlib.import_module("interop.onnx_oracle"), []

    def record(case, *others, **options):
        models.append(with_inputs(onnx.load_from_string(case.model), case.feed.values()))

    oracle.agree = record
    pytest.main(["-qq", "--tb=no", "-p", "no:cacheprovider", str(TESTS / "interop" / "test_onnx_microsoft.py")])
    return models


def with_gradients(call, *operands):
    results, pull_back = pt.vjp(call, *operands)
    return pull_back(results)


def doubled_with_gradient(x):
    def doubled(x):
        x = pt.while_loop(lambda x: x.sum() < 10, lambda x: x * 2 + 1, x)
        return pt.cond(x[0] > 0, pt.sin, pt.cos, x).sum()

    return pt.grad(doubled)(x)


def executables():
    """One for each operation and its gradient, with fixed sizes and with symbols, and a few with state and loops."""
    for case in CASES:
        dtype = pt.float32 if pt.float32 in case.dtypes else case.dtypes[-1]
        operands = Trial(None, case, dtype, max(2, case.sizes.start)).tensors(dtype, "contiguous")
        shapes = [data.shape.split() for data in case.operands]
        symbols = {at: {axis: "n" for axis, size in enumerate(shape) if size == "n"} for at, shape in enumerate(shapes)}
        for function, dynamic in [(case.call, symbols), (partial(with_gradients, case.call), None)]:
            # Not every operation has a gradient or takes symbols.
            with contextlib.suppress(pt.Error):
                yield pt.jit(function, dynamic=dynamic).compile(*operands)
    for optimizer in (pt.optim.AdamW, pt.optim.SGD):
        yield pt.jit(Learner(optimizer, dropout=0.5).step).compile(*batch())
    yield pt.jit(doubled_with_gradient).compile(pt.ones(2))


def saved_states(path):
    """The safetensors file inside each executable's file, which lies between 16 bytes of opening and a SHA-256."""
    yield (TESTS / "data" / "version1.pelton").read_bytes()[16:-32]
    for executable in executables():
        executable.save(path)
        yield path.read_bytes()[16:-32]


def program_of(state, path):
    path.write_bytes(state)
    return pt.load(path)["program"].tobytes()


def editable(data):
    """A safetensors file in the form whose header can change its length. See `as_file` in the target."""
    end = 8 + int.from_bytes(data[:8], "little")
    return data[8:end] + b"\0" + data[end:]


def safetensors_files(path):
    for name in ("version1", "version2", "dump-1"):
        yield (TESTS / "data" / f"{name}.safetensors").read_bytes()
    for dtype in pt._core.DTYPES.values():
        pt.save({"x": pt.ones((2, 1), dtype=dtype), "y": pt.zeros(0)}, path)
        # With the checksums' keys renamed, the fuzzer's changes to a tensor reach the checks that follow them.
        yield path.read_bytes().replace(b"pelton.", b"unused.")


def program_words():
    """Numbers at the edges and the names of all variants, as programs spell them."""
    for number in (-1, 64, 65, 2**31 - 1, 2**31, 2**40, 2**59, 2**63 - 1, -(2**63), 2**64 - 1):
        zigzag = 2 * number if number >= 0 else -2 * number - 1
        groups = [zigzag >> shift & 127 for shift in range(0, zigzag.bit_length(), 7)]
        yield bytes([*(group | 128 for group in groups[:-1]), groups[-1]])
    tables = "".join(
        (FUZZ.parent / "crates/ir/src" / file).read_text()
        for file in ("op/table.rs", "graph/bytes.rs", "encoding/basic.rs")
    )
    for name in sorted({*re.findall(r'"(\w+)"', tables), *pt._core.DTYPES}):
        yield bytes([2 * len(name)]) + name.encode()


def keep(target, seeds):
    folder = FUZZ / "corpus" / target
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        if len(seed) <= LARGEST_BYTES:
            (folder / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    print(f"{target}: {len(list(folder.iterdir()))} inputs")


def main():
    with tempfile.TemporaryDirectory() as folder:
        states = [*saved_states(path := Path(folder, "seed"))]
        keep("executable", (program_of(state, path) for state in states))
        files = [*safetensors_files(path), *states[::50]]
    keep("safetensors", [*files, *map(editable, files)])
    keep("onnx", node_cases() + microsoft_cases())
    words = ("".join(f"\\x{byte:02x}" for byte in word) for word in program_words())
    (FUZZ / "corpus" / "executable.dict").write_text("".join(f'"{word}"\n' for word in words))


if __name__ == "__main__":
    main()
