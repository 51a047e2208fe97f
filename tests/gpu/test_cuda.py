"""What is particular to the CUDA provider."""

import subprocess

import numpy as np
import pytest

import pelton as pt
import pelton.nn.functional as F
from gpus import GPU, counting, floats, run_python
from launching import launch
from onnx_models import build, perceptron

pytestmark = pytest.mark.skipif(GPU != "cuda:0", reason="another provider is under test")
CUDA = ["CUDAExecutionProvider"]


@pytest.fixture
def emulated():
    if "emulated" not in pt.providers.get("cuda").descriptions[0]:
        pytest.skip("needs the emulator")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with a GPU")
    return torch


@pytest.fixture
def two_devices():
    if len(pt.providers.get("cuda").devices) < 2:
        pytest.skip("needs two devices")


PRODUCTS = {
    "plain": lambda a, b: a[0] @ b[0],
    "batched": lambda a, b: a @ b,
    "transposed": lambda a, b: b.mT @ a.mT,
    "one matrix for all": lambda a, b: a @ b[1],
    "one left matrix": lambda a, b: a[1] @ b,
    "misaligned": lambda a, b: a[:, 1:, 1:] @ b[:, 1:, 3:],
    "reversed": lambda a, b: a[::-1, ::-1] @ b[:, :, ::2],
    "bias": lambda a, b: F.linear(a, b[0].T, b[1, 1]),
    "epilogue": lambda a, b: F.relu(F.linear(a, b[0].T, b[1, 0])) + 1,
}


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(pt.float64, 1e-13), (pt.float32, 2e-6), (pt.float16, 2e-3), (pt.bfloat16, 2e-2)], ids=str
)
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_librarys_products(name, dtype, tolerance):
    device = pt.providers.get("cuda", least_library_product=1).devices[0]
    operands = [pt.asarray(floats(*shape)).astype(dtype) for shape in ((3, 37, 64), (3, 64, 21))]
    expected = PRODUCTS[name](*(x.astype(pt.float64) for x in operands)).numpy()
    found = pt.jit(PRODUCTS[name])(*(x.to(device) for x in operands)).astype(pt.float64).numpy()
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def test_a_product_that_the_library_lacks_is_computed_without_it(emulated):
    older = pt.providers.get("cuda", least_library_product=1).devices[1]
    x = pt.ones((9, 9), dtype=pt.bfloat16, device=older)
    assert (x @ x).tolist() == [[9] * 9] * 9


@pytest.mark.parametrize("wrap", [lambda function: function, pt.jit], ids=["eager", "jit"])
def test_tf32_is_used_only_while_it_is_asked_for(wrap):
    faster = pt.providers.get("cuda", use_tf32=True, least_library_product=1).devices[0]
    model, x = pt.nn.Linear(256, 256, bias=False).to(GPU), pt.asarray(floats(256, 256), device=GPU)
    expected, forward = floats(256, 256).astype(float) @ model.weight.numpy().T, wrap(model)
    for device in faster, GPU, faster:
        model.to(device)
        error = np.abs(forward(x := x.to(device)).numpy() - expected).max()
        assert (error > 1e-4) == (device is faster)


@pytest.mark.parametrize("options", [{"use_tf": 1}, {"use_tf32": 2}, {"least_library_product": "many"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(pt.Error, match=next(iter(options))):
        pt.providers.get("cuda", **options)


def test_a_compiled_function_is_one_graph_whatever_its_buffers():
    def function(x):
        for _ in range(4):
            x = F.softmax(x @ x, -1) * 5
        return x

    compiled, arrays = pt.jit(function), [floats(9, 9) * scale for scale in range(5)]
    inputs = [pt.asarray(array, device=GPU) for array in arrays]
    results = [compiled(inputs[0])]
    with counting() as changes:
        results += map(compiled, inputs[1:])
    assert changes["submissions"] == 4 < changes["dispatches"]
    for result, array in zip(results, arrays, strict=True):
        np.testing.assert_allclose(result.numpy(), function(pt.asarray(array)).numpy(), atol=1e-3)


def test_kernels_are_kept_on_disk_and_a_damaged_one_is_compiled_again(tmp_path):
    def stamps():
        script = "import pelton as pt; print((-pt.asarray([1.0, 2], device='cuda')).tolist())"
        assert run_python(script, PELTON_CUDA_CACHE=str(tmp_path)).stdout == "[-1.0, -2.0]\n"
        return {file: file.stat().st_mtime_ns for file in tmp_path.iterdir()}

    (file,) = first = stamps()
    assert stamps() == first
    file.write_bytes(file.read_bytes()[:100])
    assert stamps().keys() == first.keys()
    assert file.stat().st_size > 100


def test_running_out_of_memory_costs_no_weights(emulated):
    script = """
        import pelton as pt

        model = pt.nn.Linear(4, 1000).to("cuda")
        optimizer = pt.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        def step(x):
            optimizer.zero_grad()
            pt.cumulative_sum(model(x), axis=1).square().mean().backward()
            optimizer.step()

        for train in step, pt.jit(step):
            train(pt.ones((2, 4), device="cuda"))
            before = model.weight.tolist()
            try:
                train(pt.ones((3000, 4), device="cuda"))
                pt.sync("cuda")
            except MemoryError as error:
                print("smaller batch" in str(error), model.weight.tolist() == before)
            train(pt.ones((2, 4), device="cuda"))
            print(model.weight.tolist() != before)
    """
    assert run_python(script, PELTON_EMULATED_BYTES=str(16 << 20)).stdout.split() == ["True"] * 6


def test_a_copy_between_devices_does_not_pass_through_the_host(two_devices):
    x = pt.asarray(floats(5, 7), device=GPU)
    with counting() as changes:
        back = (x.T.to("cuda:1") * 2).to(GPU)
    assert (changes["uploads"], changes["downloads"]) == (0, 0)
    np.testing.assert_array_equal(back.numpy(), floats(5, 7).T * 2)


def test_dlpack_shares_memory_on_the_device():
    x = pt.asarray(floats(5, 7), device=GPU) * 2
    with counting() as changes:
        shared = pt.from_dlpack(x)
    assert (x.__dlpack_device__(), shared.device) == ((2, 0), x.device)
    assert (changes["uploads"], changes["downloads"], changes["live_bytes"]) == (0, 0, 0)
    np.testing.assert_array_equal((shared + 1).numpy(), floats(5, 7) * 2 + 1)
    np.testing.assert_array_equal(pt.from_dlpack(x.T[1:]).numpy(), floats(5, 7).T[1:] * 2)


def test_dlpack_orders_pytorchs_streams(torch):
    ours, theirs = pt.ones((4096, 4096), device=GPU), torch.ones(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for scale in range(1, 4):
            assert torch.from_dlpack(ours @ (ours * scale)).min().item() == 4096 * scale
            assert pt.from_dlpack((theirs @ (theirs * scale)).T).min().item() == 4096 * scale


def test_values_and_bindings_stay_on_the_device():
    OrtValue, model = pt.onnx.OrtValue, perceptron().SerializeToString()
    session, x = pt.onnx.InferenceSession(model, providers=CUDA), floats(5, 4)
    given, target = (
        OrtValue.ortvalue_from_numpy(x, "cuda", 0),
        OrtValue.ortvalue_from_shape_and_type([5, 3], np.float32, "cuda", 0),
    )
    assert (session.get_providers()[0], given.device_name(), pt.onnx.get_device()) == (CUDA[0], "cuda", "GPU")
    binding, address = session.io_binding(), target.data_ptr()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, given.data_ptr())
    binding.bind_ortvalue_output("y", target)
    for scale in 1, 2, 3:
        given.update_inplace(x * scale)
        with counting() as changes:
            session.run_with_iobinding(binding)
        assert scale == 1 or (changes["uploads"], changes["downloads"]) == (0, 0)
        np.testing.assert_allclose(
            target.numpy(), pt.onnx.InferenceSession(model).run(None, {"x": x * scale})[0], atol=1e-4
        )
    assert target.data_ptr() == address
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].device_name() == "cuda"
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], target.numpy())


def test_a_value_bound_as_input_and_output_is_updated_in_place():
    text = """(float[1, n, 64] past, float[1, 1, 64] row, int64[1] at) => (float[1, n, 64] present)
        { present = TensorScatter(past, row, at) }"""
    session = pt.onnx.InferenceSession(build(text, 24).SerializeToString(), providers=CUDA)
    cache, binding = (
        pt.onnx.OrtValue.ortvalue_from_numpy(np.zeros((1, 1000, 64), np.float32), "cuda"),
        session.io_binding(),
    )
    binding.bind_ortvalue_input("past", cache)
    binding.bind_ortvalue_output("present", cache)
    binding.bind_cpu_input("row", np.ones((1, 1, 64), np.float32))
    for at in 3, 5, 8:
        binding.bind_cpu_input("at", np.array([at]))
        with counting() as changes:
            session.run_with_iobinding(binding)
    assert changes["written_bytes"] < 1024
    assert np.flatnonzero(cache.numpy()[0, :, 0]).tolist() == [3, 5, 8]


@pytest.mark.parametrize("node", ["Identity(x)", "Transpose(x)"])
def test_an_output_is_never_the_callers_input(node):
    session = pt.onnx.InferenceSession(
        build(f"(float[1, 3] x) => (float[] y) {{ y = {node} }}").SerializeToString(), providers=CUDA
    )
    given, fetches = pt.onnx.OrtValue.ortvalue_from_numpy(floats(1, 3), "cuda"), []
    session.run_with_ortvaluevector(None, ["x"], [given], ["y"], fetches, [pt.onnx.OrtDevice.make("cuda", 0)])
    given.update_inplace(np.zeros((1, 3), np.float32))
    assert fetches[0].device_name() == "cuda"
    np.testing.assert_array_equal(fetches[0].numpy().ravel(), floats(1, 3)[0])


def test_shared_memory_has_been_read_when_a_call_returns():
    value = pt.onnx.OrtValue.ortvalue_from_numpy(floats(6), "cuda")
    shared = pt.from_dlpack(value)
    with counting(settles=False) as changes:
        results = [shared * 1]
    results.append(pt.jit(lambda x: x.reshape(2, 3))(shared))
    value.update_inplace(np.zeros(6, np.float32))
    assert changes["waits"] == 1
    assert [result.flatten().tolist() for result in results] == [floats(6).tolist()] * 2


def test_an_address_that_is_not_the_devices_is_refused():
    binding, x = pt.onnx.InferenceSession(perceptron().SerializeToString(), providers=CUDA).io_binding(), floats(5, 4)
    with pytest.raises(ValueError, match="not in this GPU's memory"):
        binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.ctypes.data)


def test_ranks_exchange_through_nccl(tmp_path):
    count = min(2, len(pt.providers.get("cuda").devices))
    functions = ["collectives", "dtypes_and_layouts", "a_ring", "data_parallel", "no_tensor_passed_through_the_host"]
    status, output = launch(tmp_path, count, *functions, PROVIDER="cuda")
    assert (status, output.count("done")) == (0, count), output


def test_a_transfer_that_fails_on_one_rank_ends_the_job(tmp_path, emulated):
    status, output = launch(tmp_path, 2, "one_runs_out_of_memory", PROVIDER="cuda", PELTON_EMULATED_BYTES=str(16 << 20))
    assert status != 0 and "had begun failed on rank 1" in output, output


@pytest.mark.parametrize(
    ("driver", "remedy"),
    [
        (None, "install NVIDIA's driver"),
        ("int cuDriverGetVersion(int *it) { *it = 11040; return 0; }", "11.4.*update it"),
    ],
    ids=["none", "old"],
)
def test_without_a_fit_driver_the_cpu_works_and_the_device_says_why(tmp_path, driver, remedy):
    script = f"""
        import re
        import pelton as pt

        try:
            pt.ones(3, device="cuda:0")
        except pt.Error as error:
            print(bool(re.search("{remedy}", str(error))), pt.sum(pt.ones(3)).item(), pt.onnx.get_device())
    """
    # An empty file hides the machine's own driver.
    (library := tmp_path / "libcuda.so.1").touch()
    if driver:
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", library], input=driver, text=True, check=True)
    assert run_python(script, LD_LIBRARY_PATH=str(tmp_path), PELTON_PLUGIN_PATH="").stdout == "True 3.0 CPU\n"
