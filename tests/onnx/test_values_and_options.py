"""Element types that NumPy lacks in the caller's memory, and the options that could change a result."""

import gc

import ml_dtypes
import numpy as np
import pytest

import onnx
import pelton as pt
from onnx import TensorProto, helper, numpy_helper
from onnx_models import build, floats, normal, perceptron, session
from pelton.onnx import GraphOptimizationLevel, InferenceSession, OrtValue, SessionOptions

PACKED = ["int4", "uint4", "int2", "uint2", "float4_e2m1fn", "float6_e2m3fn"]


def cast(source, target):
    ports = [[helper.make_tensor_value_info(name, code, [5])] for name, code in (("x", source), ("y", target))]
    graph = helper.make_graph([helper.make_node("Cast", ["x"], ["y"], to=target)], "g", *ports)
    return session(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 28)]))


@pytest.mark.parametrize("name", [*PACKED, "float8_e4m3fn", "bfloat16"])
def test_a_buffer_holds_what_a_file_would_and_nothing_beyond(name):
    numbers = floats([1, 0, 1, 3, 2] if name.startswith("u") else [1, 0, -1, -2, 1])
    array = numbers.astype(getattr(ml_dtypes, name))
    tensor = numpy_helper.from_array(array)
    code, memory = tensor.data_type, np.full(16, 0xEE, np.uint8)

    binding = (writer := cast(TensorProto.FLOAT, code)).io_binding()
    binding.bind_cpu_input("x", numbers)
    binding.bind_output("y", "cpu", 0, code, [5], memory.ctypes.data)
    writer.run_with_iobinding(binding)
    assert memory.tobytes() == tensor.raw_data.ljust(16, b"\xee")
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], array, strict=True)

    binding = (reader := cast(code, TensorProto.FLOAT)).io_binding()
    binding.bind_input("x", "cpu", 0, code, [5], memory.ctypes.data)
    binding.bind_output("y")
    reader.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], numbers)

    updated = OrtValue.ortvalue_from_shape_and_type([5], code)
    updated.update_inplace(np.frombuffer(tensor.raw_data, np.uint8))
    (computed,) = writer.run_with_ort_values(None, {"x": OrtValue.ortvalue_from_numpy(numbers)})
    for value in (updated, computed, OrtValue.ortvalue_from_numpy(array)):
        assert (value.shape(), value.element_type(), value.tensor_size_in_bytes()) == ([5], code, len(tensor.raw_data))
        np.testing.assert_array_equal(reader.run(None, {"x": value})[0], numbers)
    assert pt.asarray(array).tolist() == numbers.tolist()


def test_bytes_that_are_read_as_int4_are_packed():
    memory = np.array([0x21, 0xF3, 0x77], np.uint8)
    value = OrtValue.ortvalue_from_numpy_with_onnx_type(memory, TensorProto.INT4)
    assert (value.numpy().tolist(), value.data_ptr()) == ([1, 2, 3], memory.ctypes.data)
    with pytest.raises(ValueError, match="read-only"):
        value.numpy()[0] = 0


def test_a_value_of_a_capsule_shares_its_memory_and_keeps_it_alive():
    array = floats([1, 2])
    value = OrtValue.from_dlpack(array.__dlpack__())
    value.update_inplace(floats([3, 4]))
    assert array.tolist() == [3, 4]
    kept = OrtValue.from_dlpack(np.arange(2**18)).numpy()
    gc.collect()
    assert kept[-1] == 2**18 - 1
    assert OrtValue.from_dlpack(np.eye(2, 3).T).numpy().tolist() == np.eye(3, 2).tolist()


def test_bfloat16_goes_both_ways_by_dlpack():
    x = pt.from_dlpack(OrtValue.from_dlpack(pt.asarray([1.5, -2], dtype=pt.bfloat16)))
    assert (x.dtype, x.tolist()) == (pt.bfloat16, [1.5, -2])


@pytest.mark.parametrize("level", [GraphOptimizationLevel.ORT_DISABLE_ALL, GraphOptimizationLevel.ORT_ENABLE_ALL])
@pytest.mark.parametrize("size", [1, 80])
def test_add_initializer_is_read_by_each_run_and_external_ones_are_copied(level, size):
    text = "(float[1, n] x) => (float[1, n] y) { t = Transpose(w)  p = MatMul(x, t)  y = Add(p, b) }"
    x, w, b = normal(1, size), normal(size, size), normal(size)
    options, first_bias = SessionOptions(graph_optimization_level=level), b.copy()
    options.add_initializer("w", OrtValue.ortvalue_from_numpy(w))
    options.add_external_initializers(["b"], [OrtValue.ortvalue_from_numpy(b)])
    prepared = InferenceSession(build(text, w=w * 0, b=b * 0).SerializeToString(), options)
    for _ in range(4):
        w += 1
        b += 1
        np.testing.assert_allclose(prepared.run(None, {"x": x})[0], x @ w.T + first_bias, atol=1e-3)


def test_external_data_from_memory(tmp_path):
    onnx.save(perceptron(), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    contents, options, feed = (tmp_path / "weights").read_bytes(), SessionOptions(), {"x": normal(2, 4)}
    options.add_external_initializers_from_files_in_memory(["weights"], [contents], [len(contents)])
    found = InferenceSession((tmp_path / "m.onnx").read_bytes(), options).run(None, feed)
    np.testing.assert_array_equal(found, session(perceptron()).run(None, feed))


@pytest.mark.parametrize(
    ("key", "refused", "accepted"),
    [
        ("session.disable_cpu_ep_fallback", "1", "0"),
        ("session.set_denormal_as_zero", "1", "0"),
        ("session.load_model_format", "ORT", "ONNX"),
        ("session.qdq_matmulnbits_accuracy_level", "4", "1"),
        ("optimization.enable_gelu_approximation", "1", "0"),
    ],
)
def test_an_entry_that_cannot_be_honoured_is_refused(key, refused, accepted):
    options, data = SessionOptions(), perceptron().SerializeToString()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry(key, accepted)
    InferenceSession(data, options)
    options.add_session_config_entry(key, refused)
    with pytest.raises(pt.Error, match=key):
        InferenceSession(data, options)


def test_providers_and_their_options_are_honoured_or_refused():
    options, data = SessionOptions(), perceptron().SerializeToString()
    InferenceSession(data, providers=[("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})])
    with pytest.raises(NotImplementedError, match="device_id"):
        InferenceSession(data, providers=["CPUExecutionProvider"], provider_options=[{"device_id": 1}])
    options.add_provider("CUDAExecutionProvider", {})
    with pytest.raises(RuntimeError, match="CUDAExecutionProvider"):
        InferenceSession(data, options)


def test_a_vector_of_values_is_filled_or_written_into():
    prepared, x, y = session(perceptron()), normal(2, 4), np.zeros((2, 3), np.float32)
    for fetches in ([], [OrtValue.ortvalue_from_numpy(y)]):
        prepared.run_with_ortvaluevector(None, ["x"], [OrtValue.ortvalue_from_numpy(x)], ["y"], fetches, [])
        np.testing.assert_array_equal(fetches[0].numpy(), prepared.run(None, {"x": x})[0])
    assert y.any()
