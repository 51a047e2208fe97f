"""Quantizes MiniLM with Pelton and with ONNX Runtime's tools, and times each file in both runtimes, in turns.

Then it compares the gradients of the int8 file and the float one, and times a quantized Linear layer.
"""

import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx_files
import onnxruntime as ort
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from tokenizers import Tokenizer

import pelton as pt

Feed = dict[str, np.ndarray]


def feeds(count: int) -> list[Feed]:
    """Each is 8 passages of 128 tokens from Python's language reference."""
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.no_truncation()
    tokens = np.array(tokenizer.encode(" ".join(topics.values())).ids[: count * 8 * 128]).reshape(count, 8, 128)
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids} for ids in tokens]


def in_turns(jobs: dict[str, Callable[[], object]], rounds: int = 3, calls: int = 5) -> dict[str, float]:
    """For each job, the best median of a round, in milliseconds."""

    def median(job: Callable[[], object]) -> float:
        # The threads of the job before go on spinning for a while.
        time.sleep(0.1)
        times = [time.perf_counter()]
        for _ in range(calls):
            job()
            times.append(time.perf_counter())
        return 1e3 * statistics.median(np.diff(times))

    turns = [{name: median(job) for name, job in jobs.items()} for _ in range(rounds)]
    return {name: min(turn[name] for turn in turns) for name in jobs}


def makers(source: str, calibration: list[Feed]) -> dict[str, Callable[[Path], object]]:
    def their_blocks(target: Path) -> None:
        tool = MatMulNBitsQuantizer(source, block_size=32, accuracy_level=4)
        tool.process()
        tool.model.save_model_to_file(str(target))

    def their_static(target: Path) -> None:
        rest = iter(calibration)
        reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(rest, None)})()
        kinds = {"activation_type": quantization.QuantType.QUInt8, "op_types_to_quantize": ["MatMul"]}
        quantization.quantize_static(source, target, reader, **kinds)

    return {
        "float32": lambda target: target.write_bytes(Path(source).read_bytes()),
        "4 bits": lambda target: pt.onnx.quantize(source, target, bits=4),
        "4 bits, their tool": their_blocks,
        "8 bits": lambda target: pt.onnx.quantize(source, target),
        "8 bits, their dynamic tool": lambda target: quantization.quantize_dynamic(source, target),
        "calibrated": lambda target: pt.onnx.quantize(source, target, calibration=calibration),
        "calibrated, their tool": their_static,
    }


def compare_files() -> None:
    source, (feed, *calibration) = str(onnx_files.path("minilm")), feeds(5)
    expected, jobs, facts = ort.InferenceSession(source).run(None, feed)[0], {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name, make in makers(source, calibration).items():
            make(path := Path(folder, f"{name}.onnx"))
            for api in ort, pt.onnx:
                options = api.SessionOptions()
                options.intra_op_num_threads = pt.get_num_threads()
                session = api.InferenceSession(path, options)
                jobs[f"{name} in {api.__name__}"] = job = lambda session=session: session.run(None, feed)[0]
                error = np.linalg.norm(job() - expected) / np.linalg.norm(expected)
                facts[f"{name} in {api.__name__}"] = f"{path.stat().st_size / 1e6:6.1f} MB   error {error:.3f}"
    for name, milliseconds in in_turns(jobs).items():
        print(f"{name:44}{milliseconds:8.1f} ms {facts[name]}", flush=True)


def compare_gradients() -> None:
    """Of the weights that are floats in both files, for a loss that draws each text's embedding to a random one."""
    (feed,), target, gradients = feeds(1), pt.asarray(np.random.default_rng(0).normal(size=(8, 384)), pt.float32), []
    for name in "minilm", "minilm-int8":
        module = pt.onnx.load(onnx_files.path(name))
        pt.nn.functional.mse_loss(module(**feed).mean(axis=1), target).backward()
        gradients.append({key: w.grad.numpy() for key, w in module.named_parameters() if w.grad is not None})
    shared = sorted(gradients[0].keys() & gradients[1].keys())
    exact, found = (np.concatenate([own[key].ravel() for key in shared]) for own in gradients)
    cosine = exact @ found / np.linalg.norm(exact) / np.linalg.norm(found)
    print(f"the gradient of {len(shared)} weights through the int8 file has a cosine of {cosine:.3f} with float32's")


@pt.no_grad()
def compare_layers(side: int = 4096) -> None:
    layers = {bits: pt.nn.Linear(side, side) for bits in (32, 8, 4)}
    for bits in 8, 4:
        pt.quantize(layers[bits], bits)
    for rows in 1, 8, 256:
        x, jobs = pt.randn(rows, side), {}
        for bits, layer in layers.items():
            for mode, function in {"eager": layer, "jit": pt.jit(layer)}.items():
                jobs[f"{bits} {mode}"] = lambda function=function, x=x: function(x).numpy()
        print(f"{rows:4} rows, ms:", *(f"  {name} {ms:.2f}" for name, ms in in_turns(jobs).items()), flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    compare_files()
    compare_gradients()
    compare_layers()
