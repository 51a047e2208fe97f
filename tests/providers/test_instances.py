"""Sharing instances and devices, and the functions that a plugin adds."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pelton as pt
from onnx_models import normal, perceptron, perceptron_of, stored


def at_once(work, threads=8):
    barrier = threading.Barrier(threads)

    def start(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(start, range(threads)))


def test_equal_options_share_an_instance(example):
    first = pt.providers.get("example", without="sum", verbose=False)
    assert pt.providers.get("example", verbose=0, without="sum") is first is not example
    assert pt.providers.get("example") is example
    assert example.functions["stats"]()["instances_made"] == 2


def test_an_instance_is_made_once_under_a_race(build):
    pt.providers.register("toy", build("table.create_instance = create_slowly"))
    providers = at_once(lambda _: pt.providers.get("toy"))
    assert len(set(providers)) == providers[0].functions["stats"]()["instances_made"] == 1


def test_models_share_an_instance(example):
    for _ in range(2):
        session = pt.onnx.InferenceSession(perceptron().SerializeToString(), providers=["example"])
        session.run(None, {"x": normal(2, 4)})
    pt.nn.Linear(2, 2).to("example")
    assert example.functions["stats"]()["instances_made"] == 1


def test_the_callers_options_win_over_the_defaults(plugin):
    default = plugin(without="sum", verbose=False)
    own = pt.providers.get("example", without="add")
    assert own.options == {"without": "add", "verbose": False}
    assert [provider.functions["computes"]("sum") for provider in (default, own)] == [0, 1]
    assert pt.providers.get("example", without="sum") is default


def test_work_follows_the_options_of_its_tensors_instance(example):
    fussy = pt.ones(2, device=pt.providers.get("example", without="negative").devices[0])
    plain = pt.ones(2, device="example:0")
    assert (-plain).tolist() == [-1, -1]
    with pytest.raises(NotImplementedError, match="negative"):
        -fussy  # noqa: B018
    assert (plain + fussy).tolist() == [2, 2]


def test_an_unknown_option_is_refused_by_name(example):
    with pytest.raises(ValueError, match=r"'example'.*no option \"speed\""):
        pt.providers.get("example", speed=11)
    with pytest.raises(ValueError, match="zero byte"):
        pt.providers.get("example", without="\0")
    assert pt.providers.load_errors() == {}


def test_a_plugin_can_make_its_own_key(plugin):
    provider = plugin("table.sharing_key = share_unless_without_differs")
    assert pt.providers.get("example", verbose=False) is provider
    assert pt.providers.get("example", without="sum") is not provider


def test_a_plugin_can_opt_out_of_sharing(plugin):
    first, second = plugin("table.sharing_key = share_with_none"), pt.providers.get("example")
    assert (first is second, first.functions["stats"]()["instances"]) == (False, 2)
    assert (pt.ones(2, device="example") + pt.ones(2, device="example")).tolist() == [2, 2]
    first.functions["fail_in"]("sharing_key")
    with pytest.raises(RuntimeError, match="sharing_key went wrong"):
        pt.providers.get("example")


def test_a_device_is_opened_once_for_all_threads_and_instances(plugin):
    stats = plugin("table.open_device = open_slowly").functions["stats"]
    assert stats()["devices_opened"] == 0

    def work(number):
        device = pt.providers.get("example", without=f"nothing{number % 4}").devices[number % 2]
        return -pt.asarray([float(number)], device=device)

    assert [tensor.item() for tensor in at_once(work)] == [-number for number in range(8)]
    assert stats()["devices_opened"] == 2


def test_clearing_the_cache_leaves_models_working(build):
    pt.providers.register("toy", build())
    model, x = perceptron(), normal(2, 4)
    session = pt.onnx.InferenceSession(model.SerializeToString(), providers=["toy"])
    module = pt.onnx.load(model.SerializeToString()).to("toy")
    with pt.no_grad():
        executable = pt.jit(module).compile(pt.asarray(x, device="toy"))
    pt.providers.clear_cache()
    gc.collect()
    on_new = pt.asarray(x, device="toy")
    for result in (session.run(None, {"x": x})[0], module(on_new).detach().numpy(), executable(on_new).numpy()):
        np.testing.assert_allclose(result, perceptron_of(x, **stored(model)), rtol=1e-4, atol=1e-5)
    stats = pt.providers.get("toy").functions["stats"]()
    assert (stats["instances"], stats["devices_opened"]) == (2, 1)


def test_a_forgotten_instance_goes_with_its_last_tensor(example):
    x = -pt.ones(2, device=pt.providers.get("example", verbose=False).devices[0])
    pt.sync()
    pt.providers.clear_cache()
    assert example.functions["stats"]()["instances"] == 2
    del x
    stats = example.functions["stats"]()
    assert (stats["instances"], stats["programs"], stats["buffers"]) == (1, 0, 0)


@pytest.mark.parametrize("value", [None, -(2**63), 0, 0.1, "", "größe"])
def test_a_function_takes_and_gives_a_value(plugin, value):
    answer = plugin("").functions["echo"](value)
    assert (answer, type(answer)) == (value, type(value))


def test_a_function_refuses_what_it_cannot_take(plugin):
    functions = plugin("").functions
    assert functions["echo"]() is None
    with pytest.raises(ValueError, match="computes: it takes the name of an operation"):
        functions["computes"](3)
    with pytest.raises(TypeError, match="echo"):
        functions["echo"]([1])
    with pytest.raises(OverflowError):
        functions["echo"](2**63)


def test_empty_cache_reaches_the_open_devices(plugin, capfd):
    plugin("")
    assert pt.asarray([1.0], device="example").item() == 1
    pt.providers.get("example").functions["log"](1)
    pt.empty_cache()
    pt.providers.get("example").functions["log"](0)
    assert set(capfd.readouterr().out.split()) - {"release_buffer"} == {"empty_cache"}
