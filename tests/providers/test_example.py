"""The example plugin computes what NumPy does, in its own memory."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pelton as pt
from onnx_models import normal

FROZEN = Path(__file__).parents[1] / "data" / "plugin-abi-1"

CASES = {
    "arithmetic": (lambda xp, a, b: -(a + b) * (a - 2) / (b * b + 1), (2, 1, 4), (3, 1)),
    "scalars": (lambda xp, a, b: a * b, (), ()),
    "empty": (lambda xp, a, b: a + b, (0, 3), (3,)),
    "matmul": (lambda xp, a, b: a @ b, (3, 4), (4, 5)),
    "matmul of batches": (lambda xp, a, b: a @ b, (2, 1, 3, 4), (5, 4, 1)),
    "matmul of vectors": (lambda xp, a, b: a @ b, (4,), (4,)),
    "matmul of nothing": (lambda xp, a, b: a @ b, (3, 0), (0, 2)),
    "permute_dims": (lambda xp, a: xp.permute_dims(a, (2, 0, 3, 1)), (2, 3, 1, 4)),
    "reshape": (lambda xp, a: xp.reshape(a.T, (2, 6)), (3, 4)),
    "broadcast_to": (lambda xp, a: xp.broadcast_to(a, (2, 3, 4)), (3, 1)),
    "sum": (lambda xp, a: xp.sum(a, axis=(0, 2)), (2, 3, 4)),
    "sum that keeps axes": (lambda xp, a: xp.sum(a, axis=1, keepdims=True), (2, 3, 4)),
    "sum of nothing": (lambda xp, a: xp.sum(a, axis=0), (0, 3)),
    "mean": (lambda xp, a: xp.mean(a), (2, 3)),
    "relu": (lambda xp, a: np.maximum(a, 0) if xp is np else pt.nn.functional.relu(a), (7,)),
}


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("case", CASES)
def test_an_operation_gives_numpys_result(example, case, compiles):
    formula, *shapes = CASES[case]
    arrays = [np.asarray(normal(*shape, seed=seed)) for seed, shape in enumerate(shapes)]

    def function(*tensors):
        return formula(pt, *tensors)

    result = (pt.jit(function) if compiles else function)(*(pt.asarray(a, device="example:1") for a in arrays))
    assert result.device == pt.Device("example:1")
    np.testing.assert_allclose(result.numpy(), formula(np, *arrays), rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float64"])
def test_it_holds_dtypes_that_it_cannot_compute(example, dtype):
    array = np.arange(6).reshape(2, 3).T.astype(dtype)
    np.testing.assert_array_equal(pt.asarray(array, device="example").numpy(), array, strict=True)


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "jit"])
def test_a_linear_model_trains_without_the_cpu(example, compiles):
    x, y, weight = normal(8, 3), normal(8, 2), normal(3, 2)
    trained = pt.asarray(weight.copy(), device="example").requires_grad_()

    def step(x, y):
        trained.grad = None
        error = pt.nn.functional.relu(x @ trained) - y
        (error * error).mean().backward()
        with pt.no_grad():
            trained.sub_(0.1 * trained.grad)

    step = pt.jit(step) if compiles else step
    for _ in range(3):
        step(pt.asarray(x, device="example"), pt.asarray(y, device="example"))
        weight -= 0.1 * x.T @ ((np.maximum(x @ weight, 0) - y) * (x @ weight > 0)) * 2 / y.size
    np.testing.assert_allclose(trained.detach().numpy(), weight, rtol=1e-5)
    assert example.functions["stats"]()["runs"] >= 3


def test_buffers_are_released_with_their_tensors(example):
    stats = example.functions["stats"]
    x = pt.asarray(normal(3), device="example")
    y = (x + x) * x
    pt.sync()
    assert stats()["buffers"] == 2
    del x, y
    assert stats()["buffers"] == 0


def test_an_operation_is_compiled_once_for_each_shape(example):
    for size in (3, 3, 4, 3):
        (-pt.asarray(normal(size), device="example")).numpy()
    stats = example.functions["stats"]()
    assert (stats["compilations"], stats["runs"]) == (2, 4)


def test_threads_share_a_program_and_a_buffer(example):
    shared, function = pt.asarray(normal(5, 5), device="example"), pt.jit(lambda a, b: a @ b + a)

    def work(seed):
        return function(pt.asarray(normal(5, 5, seed=seed), device="example"), shared).numpy()

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(work, range(48)))
    expected = [normal(5, 5, seed=seed) @ normal(5, 5) + normal(5, 5, seed=seed) for seed in range(48)]
    np.testing.assert_allclose(results, expected, rtol=1e-5, atol=1e-5)


def test_it_describes_itself(example):
    assert pt.devices() == [*pt.providers.get("cpu").devices, pt.Device("example:0"), pt.Device("example:1")]
    assert example.descriptions == ["imaginary accelerator 0", "imaginary accelerator 1"]
    assert (example.name, example.version, sorted(example.functions)) == ("example", "1.0.0", ["computes", "stats"])


def test_verbose_prints_what_is_compiled(plugin, capfd):
    plugin(verbose=True)
    (-pt.asarray(normal(2), device="example")).numpy()
    assert capfd.readouterr().err == "example: compiled negative\n"


def test_a_plugin_built_against_the_first_header_still_works(compiled):
    pt.providers.register("first", compiled(FROZEN / "example.c", f"-I{FROZEN}"), without="divide")
    a, b = normal(2, 3, 4), normal(4, 5)

    @pt.jit
    def function(a, b):
        product = pt.permute_dims(pt.nn.functional.relu(a @ b), (2, 0, 1))
        return pt.host_callback(np.tanh, pt.Spec((5, 3), pt.float32), product.sum(axis=1)) - 1

    result = function(pt.asarray(a, device="first:1"), pt.asarray(b, device="first:1"))
    np.testing.assert_allclose(result.numpy(), np.tanh(np.maximum(a @ b, 0).sum(axis=0).T) - 1, atol=1e-6)
    assert list(map(pt.providers.get("first").functions["computes"], ["add", "divide"])) == [1, 0]


def test_a_plugin_that_binds_sizes_compiles_once(plugin, capfd):
    parts = "table.compile = compile_unbound, table.run = run_unbound, table.release_program = release_unbound"
    plugin(f"{parts}, table.binds_sizes = true").functions["log"](1)
    squared = pt.jit(lambda x: x * x, dynamic={"x": {0: "rows"}})
    for rows in 3, 5:
        assert squared(pt.asarray([-2.0] * rows, device="example:0")).tolist() == [4] * rows
    lines = capfd.readouterr().out.splitlines()
    assert [line for line in lines if line.startswith(("compile", "size"))] == ["compile", "size 3", "size 5"]
