"""Tensors, modules, optimizers and files on a plugin's devices."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pelton as pt
from onnx_models import normal

pytestmark = pytest.mark.usefixtures("example")

X = normal(5, 3)


def places(tensors):
    return {str(tensor.device) for tensor in tensors}


def linear_of(layer, x):
    return x @ layer.weight.detach().numpy().T + layer.bias.detach().numpy()


@pytest.mark.parametrize("other", ["cpu:0", "example:1"])
@pytest.mark.parametrize(
    "function",
    [pt.add, pt.jit(lambda a, b: a * b), lambda a, b: pt.concat([a, b]), lambda a, b: a.add_(b)],
    ids=["eager", "jit", "list", "in place"],
)
def test_mixing_devices_names_both(function, other):
    with pt.providers.fallback(), pytest.raises(pt.errors.ExecutionError, match=f"example:0 and {other}"):
        function(pt.ones(2, device="example:0"), pt.ones(2, device=other))


def test_numbers_and_arrays_go_where_they_are_used():
    y = 2 * pt.asarray(X, device="example:1") + X
    assert places([y, pt.zeros_like(y)]) == {"example:1"}
    np.testing.assert_allclose(y.numpy(), 3 * X, rtol=1e-6)


@pytest.mark.parametrize("wrap", [lambda function: function, pt.jit], ids=["eager", "jit"])
def test_a_gradient_comes_back_through_each_move(wrap):
    def function(x):
        there = x.to_device("example:0")
        further = (there * there).to_device("example:1")
        return pt.sin((-further).to_device("cpu")).sum()

    x = pt.asarray(X).requires_grad_()
    wrap(function)(x).backward()
    assert places([x.grad]) == {"cpu:0"}
    np.testing.assert_allclose(x.grad.numpy(), -2 * X * np.cos(X * X), rtol=1e-5)


def test_a_module_moves_with_its_buffers_and_gradients():
    model = pt.nn.Sequential(pt.nn.Linear(3, 2), pt.nn.BatchNorm1d(2))
    model(pt.asarray(X)).sum().backward()
    weight, expected = model[0].weight, linear_of(model[0], X)
    assert model.to("example:1") is model
    assert model[0].weight is weight
    assert places([*model.state_dict().values(), weight.grad]) == {"example:1"}
    np.testing.assert_allclose(model[0](pt.asarray(X, device="example:1")).detach().numpy(), expected, atol=1e-6)


def test_a_compiled_module_follows_a_move():
    layer = pt.nn.Linear(3, 2)
    function = pt.jit(layer)
    for device in ("cpu:0", "example:1", "cpu:0"):
        layer.to(device)
        y = function(pt.asarray(X, device=device))
        assert places([y]) == {device}
        np.testing.assert_allclose(y.detach().numpy(), linear_of(layer, X), atol=1e-6)


def test_the_default_device_holds_for_one_thread():
    with pt.default_device("example:1"), ThreadPoolExecutor(1) as pool:
        made = [pt.ones(2), pt.asarray([1]), pt.arange(3), pt.randn(2), pt.eye(2), pt.linspace(0, 1, 3)]
        assert places([*made, *pt.nn.Linear(2, 2).parameters()]) == {"example:1"}
        assert places([pt.ones(2, device="cpu"), pool.submit(pt.ones, 2).result()]) == {"cpu:0"}
    assert places([pt.ones(2)]) == {"cpu:0"}


def test_a_seed_gives_the_same_numbers_on_every_device():
    draws = []
    for device in ("cpu", "example"):
        pt.manual_seed(3)
        draws.append(pt.randn(4, device=device).tolist())
    assert draws[0] == draws[1]


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "jit"])
def test_dampened_steps_on_a_plugin(compiles):
    weight = pt.nn.Parameter(pt.ones(2, device="example:1"))
    optimizer = pt.optim.SGD([weight], lr=0.25, momentum=0.5, dampening=0.75)
    step, weight.grad = pt.jit(optimizer.step) if compiles else optimizer.step, pt.ones_like(weight)
    with pt.providers.fallback():
        step()
        step()
    assert weight.tolist() == [1 - 0.25 - 0.25 * 0.75] * 2


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "jit"])
def test_small_updates_of_a_half_precision_weight_add_up(compiles):
    with pt.providers.fallback():
        weight = pt.nn.Parameter(pt.ones(2, pt.float16, device="example:1"))
        optimizer = pt.optim.Adam([weight], lr=2**-14)
        step, weight.grad = pt.jit(optimizer.step) if compiles else optimizer.step, pt.ones_like(weight)
        for _ in range(16):
            step()
    assert places(optimizer.state[weight].values()) == {"example:1"}
    assert weight.tolist() == [1 - 2**-10] * 2


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "jit"])
def test_an_optimizer_keeps_its_state_with_the_weights(compiles):
    weight = pt.nn.Parameter(pt.asarray(X, device="example:1"))
    optimizer = pt.optim.SGD([weight], lr=0.1, momentum=0.9)

    def step():
        optimizer.zero_grad()
        (weight * weight).sum().backward()
        optimizer.step()

    step, expected, velocity = pt.jit(step) if compiles else step, X, 0
    for _ in range(3):
        with pt.providers.fallback():
            step()
        velocity = 0.9 * velocity + 2 * expected
        expected = expected - 0.1 * velocity
    kept = optimizer.state_dict()["state"][0]["momentum_buffer"]
    assert places([weight, kept]) == {"example:1"}
    np.testing.assert_allclose([weight.detach().numpy(), kept.numpy()], [expected, velocity], rtol=1e-4, atol=1e-6)


def test_training_resumes_on_another_device(tmp_path):
    def trained(device, state=None):
        weight = pt.nn.Parameter(pt.asarray(X, device=device))
        optimizer = pt.optim.Adam([weight], lr=0.1)
        if state:
            optimizer.load_state_dict(state)
        with pt.providers.fallback():
            (weight * weight).sum().backward()
            optimizer.step()
        return weight, optimizer

    pt.save(trained("example:0")[1].state_dict(), tmp_path / "adam.safetensors")
    weight, optimizer = trained("example:1", pt.load(tmp_path / "adam.safetensors"))
    state = optimizer.state_dict()["state"][0]
    assert (places([weight, state["exp_avg"]]), float(state["step"])) == ({"example:1"}, 2)
    np.testing.assert_allclose(state["exp_avg"].numpy(), 0.19 * 2 * X, rtol=1e-5)
    np.testing.assert_allclose(weight.detach().numpy(), X - 0.1 * np.sign(X), atol=1e-4)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_stays_on_its_device(duplicate):
    x, device, layer = duplicate([pt.asarray(X, device="example:1"), pt.Device("example:1"), pt.nn.Linear(3, 2)])
    assert (x.device, x.tolist()) == (device, X.tolist())
    assert places(duplicate(layer.to(device)).parameters()) == {"example:1"}


def test_a_file_belongs_to_no_device(tmp_path):
    layer, other = pt.nn.Linear(3, 2).to("example:0"), pt.nn.Linear(3, 2).to("example:1")
    pt.save(layer.state_dict(), path := tmp_path / "layer.safetensors")
    assert places(pt.load(path).values()) == {"cpu:0"}
    other.load_state_dict(pt.load(path))
    assert (places(other.parameters()), other.weight.tolist()) == ({"example:1"}, layer.weight.tolist())


def test_an_executable_runs_on_any_device_of_its_provider():
    executable = pt.jit(lambda x: x * x).compile(x := pt.asarray(X, device="example:0"))
    assert executable.devices == pt.providers.get("example").devices
    (y,) = executable.execute([x], device="example:1")
    assert (places([y]), y.tolist()) == ({"example:1"}, (X * X).tolist())
    assert executable.placement == {"example:1": {"multiply": 1}}
    with pytest.raises(RuntimeError, match="example:0 or example:1, not on cpu:0"):
        executable.execute([x], device="cpu")


@pytest.mark.parametrize(("made_on", "loaded_on"), [("cpu:0", "example:1"), ("example:0", "cpu:0")])
def test_a_saved_executable_loads_on_another_device(tmp_path, made_on, loaded_on):
    layer = pt.nn.Linear(3, 2).to(made_on)
    with pt.no_grad():
        pt.jit(layer).compile(pt.asarray(X, device=made_on)).save(tmp_path / "layer.pelton")
    loaded = pt.load_executable(tmp_path / "layer.pelton", device=loaded_on)
    y = loaded(pt.asarray(X, device=loaded_on))
    assert places([y, *loaded.state]) == {*loaded.placement} == {loaded_on}
    np.testing.assert_allclose(y.numpy(), linear_of(layer, X), atol=1e-6)
