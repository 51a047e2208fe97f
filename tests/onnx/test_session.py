"""ONNX Runtime's interface."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnx
import pelton as pt
from onnx_models import build, floats, normal, perceptron, perceptron_of, run, session, stored
from pelton.onnx import InferenceSession, OrtValue, RunOptions, SessionOptions

WEIGHTS = stored(perceptron())


def check(y, x, **changed):
    np.testing.assert_allclose(y, perceptron_of(x, **WEIGHTS | changed), rtol=1e-4, atol=1e-5)


def test_descriptions_and_metadata():
    model = build(
        "(float[batch, ?, 3] x, seq(int64[2]) s, float[1] bias) => (float[batch] y) { y = Add(x, bias) }",
        bias=floats([1]),
    )
    model.producer_name, model.doc_string, model.model_version = "maker", "what it does", 7
    onnx.helper.set_model_props(model, {"labels": "é,b"})
    prepared = session(model)
    described = [(port.name, port.type, port.shape) for port in prepared.get_inputs()]
    assert described == [("x", "tensor(float)", ["batch", None, 3]), ("s", "seq(tensor(int64))", [])]
    assert [port.name for port in prepared.get_overridable_initializers()] == ["bias"]
    assert [port.shape for port in prepared.get_outputs()] == [["batch"]]
    about = prepared.get_modelmeta()
    assert (about.producer_name, about.description, about.version, about.graph_name) == (
        "maker",
        "what it does",
        7,
        "g",
    )
    assert about.custom_metadata_map == {"labels": "é,b"}


def test_an_initializer_can_be_overridden_for_one_run_or_for_all():
    prepared = session(build("(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", w=floats([1, 2])))
    results = [prepared.run(None, {"x": [0, 0], **extra})[0].tolist() for extra in ({}, {"w": [5, 6]}, {})]
    assert results == [[1, 2], [5, 6], [1, 2]]
    options = SessionOptions()
    options.add_initializer("b2", OrtValue.ortvalue_from_numpy(floats([9, 8, 7])))
    (y,) = InferenceSession(perceptron().SerializeToString(), options).run(None, {"x": normal(2, 4)})
    check(y, normal(2, 4), b2=floats([9, 8, 7]))


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {}, r'required inputs \["x"\]'),
        (None, {"x": normal(1, 4), "z": 0}, "no input 'z'"),
        (["z"], {"x": normal(1, 4)}, "no output 'z'"),
        (None, {"x": normal(4)}, r'"x" has shape \(4,\), but the model needs \(batch, 4\)'),
        (None, {"x": normal(2, 5)}, r"\(2, 5\)"),
        (None, {"x": [[1, 2], [3]]}, "the input 'x' is not an array"),
    ],
)
def test_a_wrong_call_names_the_cause(names, feed, message):
    with pytest.raises(ValueError, match=message):
        session(perceptron()).run(names, feed)


def test_a_failure_names_its_node_and_the_session_goes_on():
    prepared = session(build("(int64[n] i) => (float[n] y) { [lookup] y = Gather(w, i) }", w=floats([1, 2, 3])))
    with pytest.raises(IndexError, match='Gather node "lookup"'):
        prepared.run(None, {"i": [0, 20]})
    assert prepared.run(None, {"i": [2]})[0].tolist() == [3]
    assert prepared.explain() == "it ran compiled"
    pt.sync()


def test_odd_arrays_give_what_clean_ones_do_and_are_never_aliased():
    prepared, x = session(perceptron()), normal(5, 4)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(5, 4)
    for odd in (np.asfortranarray(x), x[::-1].copy()[::-1], x.astype(">f4"), unaligned, pt.asarray(x)):
        check(prepared.run(None, {"x": odd})[0], x)
    check(prepared.run(None, {"x": np.broadcast_to(x[:1], (5, 4))})[0], x[[0] * 5])
    y = run(build("(float[5, 4] x) => (float[5, 4] y) { y = Identity(x) }"), x=x)
    assert y.flags.writeable and not np.shares_memory(x, y)


def test_a_new_size_needs_no_compilation():
    nodes = """
        c = Conv<auto_pad = "SAME_UPPER", strides = [2]>(x, k)
        p = MaxPool<kernel_shape = [3], strides = [2], ceil_mode = 1, pads = [1, 1]>(c)
        s = Shape(p)  n = Gather(s, last)  r = Range(zero, n, one)  f = Cast<to = 1>(r)  y = Add(p, f)
    """
    model = build(f"(float[b, 1, t] x) => (float[b, 1, u] y) {{ {nodes} }}", k=normal(1, 1, 3), last=-1, zero=0, one=1)
    compiled, walked = session(model), session(model, compiles=False)
    for length in range(3, 30):
        feed = {"x": normal(length % 3 + 1, 1, length)}
        np.testing.assert_allclose(compiled.run(None, feed)[0], walked.run(None, feed)[0], rtol=1e-5, atol=1e-6)
    assert (compiled.compilations, compiled.explain()) == (1, "it ran compiled")


def test_sizes_of_one_name_may_differ():
    prepared = session(build("(float[n] a, float[n] b) => (float[m] y) { y = Concat<axis = 0>(a, b) }"))
    assert prepared.run(None, {"a": [1], "b": [2]})[0].tolist() == [1, 2]
    assert prepared.run(None, {"a": [1], "b": [2, 3]})[0].tolist() == [1, 2, 3]


def test_a_graph_that_cannot_be_compiled_says_why():
    prepared = session(build("(float[2, 3] x, int64[1] axes) => (float[n] y) { y = ReduceSum<keepdims = 0>(x, axes) }"))
    for axis in (0, 1):
        y = prepared.run(None, {"x": normal(2, 3), "axes": [axis]})[0]
        np.testing.assert_allclose(y, normal(2, 3).sum(axis), rtol=1e-6)
    assert "ReduceSum" in prepared.explain() and prepared.compilations == 1


def test_threads_run_at_once():
    prepared, inputs = session(perceptron()), [normal(1 + seed * 37 % 400, 4, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for x, (y,) in zip(inputs, pool.map(lambda x: prepared.run(None, {"x": x}), inputs), strict=True):
            check(y, x)


def test_the_callers_modes_and_thread_count_stay_apart():
    options, before = SessionOptions(), pt.get_num_threads()
    options.intra_op_num_threads = 1
    with pt.autocast():
        (y,) = InferenceSession(perceptron().SerializeToString(), options).run(None, {"x": normal(500, 4)})
    check(y, normal(500, 4))
    assert pt.get_num_threads() == before


ENDLESS = """(float[1] x, int64 steps) => (float[1] y) {
    y = Loop<body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) { d = Identity(c)  w = Sin(v) }>(steps, , x)
}"""


@pytest.mark.parametrize("compiles", [True, False])
def test_terminate_ends_a_run_and_can_be_cleared(compiles):
    prepared, options = session(build(ENDLESS), compiles), RunOptions()
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    for steps in (2**62, 1):
        with pytest.raises(RuntimeError, match="terminated"):
            prepared.run(None, {"x": [1], "steps": steps}, options)
    options.terminate = False
    np.testing.assert_allclose(prepared.run(None, {"x": [1], "steps": 2}, options)[0], np.sin(np.sin(1)), rtol=1e-6)
    pt.sync()


def test_a_run_does_not_wait_behind_another_threads():
    prepared, options = session(build(ENDLESS)), RunOptions()
    with ThreadPoolExecutor(1) as pool:
        endless = pool.submit(prepared.run, None, {"x": [1], "steps": 2**62}, options)
        watchdog = threading.Timer(30, setattr, (options, "terminate", True))
        watchdog.start()
        for _ in range(200):
            assert prepared.run(None, {"x": [1], "steps": 0})[0].tolist() == [1]
        watchdog.cancel()
        was_stopped, options.terminate = options.terminate, True
        assert "terminated" in str(endless.exception()) and not was_stopped


def test_external_initializers_need_no_file(tmp_path):
    onnx.save(perceptron(), tmp_path / "m.onnx", save_as_external_data=True, location="gone")
    (tmp_path / "gone").unlink()
    options = SessionOptions()
    options.add_external_initializers(list(WEIGHTS), [OrtValue.ortvalue_from_numpy(w) for w in WEIGHTS.values()])
    check(InferenceSession(tmp_path / "m.onnx", options).run(None, {"x": normal(2, 4)})[0], normal(2, 4))
    options.add_external_initializers(["typo"], [OrtValue.ortvalue_from_numpy(normal(2))])
    with pytest.raises(ValueError, match="typo"):
        InferenceSession(tmp_path / "m.onnx", options)


@pytest.mark.parametrize("compiles", [True, False])
def test_ctrl_c_ends_a_run(compiles):
    prepared = session(build(ENDLESS), compiles)
    threading.Timer(0.1, signal.raise_signal, (signal.SIGINT,)).start()
    with pytest.raises(KeyboardInterrupt):
        prepared.run(None, {"x": [1], "steps": 2**62})
    assert prepared.run(None, {"x": [1], "steps": 0})[0].tolist() == [1]
    pt.sync()


def test_an_ortvalue_is_the_arrays_own_memory():
    x, prepared = normal(2, 4), session(perceptron())
    value = OrtValue.ortvalue_from_numpy(x)
    assert (value.data_ptr(), value.shape(), value.data_type()) == (x.ctypes.data, [2, 4], "tensor(float)")
    assert OrtValue.ortvalue_from_numpy(x.T).numpy().flags.c_contiguous
    value.update_inplace(normal(2, 4, seed=1))
    np.testing.assert_array_equal(x, normal(2, 4, seed=1))
    check(prepared.run_with_ort_values(["y"], {"x": value})[0].numpy(), x)


def test_a_binding_reads_and_writes_the_callers_buffers():
    prepared, x, y = session(perceptron()), normal(2, 4), np.zeros((2, 3), np.float32)
    binding = prepared.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    for _ in range(2):
        x += 1
        prepared.run_with_iobinding(binding)
        check(y, x)
    assert binding.get_outputs()[0].data_ptr() == y.ctypes.data
    binding.bind_cpu_input("x", normal(5, 4))
    with pytest.raises(ValueError, match=r"'y' is float32\(5, 3\), but its buffer is float32\(2, 3\)"):
        prepared.run_with_iobinding(binding)
    check(y, x)
    binding.bind_output("y")
    with pytest.raises(RuntimeError, match="not there until"):
        binding.get_outputs()
    prepared.run_with_iobinding(binding)
    check(binding.copy_outputs_to_cpu()[0], normal(5, 4))


@pytest.mark.parametrize("compiles", [True, False])
def test_outputs_may_be_bound_over_the_inputs(compiles):
    model = build("(float[2] a, float[2] b) => (float[2] c, float[2] d) { c = Identity(b)  d = Identity(a) }")
    prepared, a, b = session(model, compiles), floats([1, 2]), floats([3, 4])
    binding = prepared.io_binding()
    for source, target, array in (("a", "c", a), ("b", "d", b)):
        binding.bind_cpu_input(source, array)
        binding.bind_ortvalue_output(target, OrtValue.ortvalue_from_numpy(array))
    prepared.run_with_iobinding(binding)
    assert (a.tolist(), b.tolist()) == ([3, 4], [1, 2])


def test_a_provider_that_is_not_there_is_never_the_cpu_silently():
    data = perceptron().SerializeToString()
    with pytest.raises(RuntimeError, match="CUDAExecutionProvider"):
        InferenceSession(data, providers=["CUDAExecutionProvider"])
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        prepared = InferenceSession(data, providers=["CUDAExecutionProvider", ("CPUExecutionProvider", {})])
    assert prepared.get_providers() == ["CPUExecutionProvider"]


def test_a_seeded_node_repeats_from_session_to_session_but_not_from_run_to_run():
    model = build("() => (float[2000] y) { y = RandomNormal<shape = [2000], seed = 3.0, mean = 5.0, scale = 2.0>() }")
    first, second = ([prepared.run(None, {})[0] for _ in range(2)] for prepared in (session(model), session(model)))
    np.testing.assert_array_equal(first, second)
    assert not np.array_equal(*first)
    np.testing.assert_allclose([first[0].mean(), first[0].std()], [5, 2], atol=0.2)


def test_the_backend_interface():
    check(pt.onnx.backend.prepare(perceptron()).run([normal(2, 4)])["y"], normal(2, 4))
    (y,) = pt.onnx.backend.run_node(onnx.helper.make_node("Sub", ["a", "b"], ["y"]), [floats([3]), floats([1])])
    assert y.tolist() == [2]
    assert not pt.onnx.backend.is_compatible(build("(float[2] x) => (float[2] y) { y = Frobnicate(x) }"))


def test_standing_in_for_onnxruntime_needs_neither_it_nor_onnx(tmp_path):
    onnx.save(perceptron(), tmp_path / "m.onnx")
    program = """if True:
        import sys, types
        sys.modules["onnx"] = sys.modules["torch"] = None
        import pelton as pt
        pt.onnx.install_as_onnxruntime()
        import onnxruntime
        assert onnxruntime.InferenceSession is pt.onnx.InferenceSession
        pt.onnx.load("m.onnx").save("n.onnx")
        print(onnxruntime.InferenceSession("n.onnx").run(None, {"x": [[0, 0, 0, 0]]})[0].shape)
        sys.modules["onnxruntime"] = types.ModuleType("onnxruntime")
        pt.onnx.install_as_onnxruntime()
    """
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "(1, 3)\n" and "onnxruntime is imported already" in done.stderr
