"""What is particular to the provider for Vulkan, Metal and DirectX 12: its limits and its batches."""

import sys

import numpy as np
import pytest

import pelton as pt
from gpus import GPU, call, counting, floats, run_python

pytestmark = pytest.mark.skipif(GPU != "gpu:0", reason="another provider is under test")


def limited(**options):
    return pt.providers.get("gpu", **options).devices[0]


def every_kind_of_kernel(x, weight, indices):
    product = x @ weight
    picked = pt.take(product, indices, axis=0)
    added = product.index_add(0, indices, picked)
    return product, picked, added, pt.sum(x * x, axis=0), pt.cumulative_sum(x, axis=0), pt.argsort(indices), x[::-1].T


def test_the_adapter_is_described():
    info = call("adapter_info", 0)
    assert info["name"]
    assert info["kind"] in ("discrete", "integrated", "virtual", "other", "software")
    assert info["backend"] in ("vulkan", "metal", "dx12")
    assert 0 < info["max_binding_bytes"] <= info["max_buffer_bytes"]


@pytest.mark.parametrize("options", [{"max_workgroup": 3}, {"max_workgroups": 0}, {"max_binding_bytes": "plenty"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(pt.Error, match=next(iter(options))):
        limited(**options)


@pytest.mark.parametrize("options", [{"max_workgroups": 3}, {"max_binding_bytes": 8192}])
def test_lower_limits_give_the_same_results(options):
    arrays = floats(130, 37), floats(37, 35), np.random.default_rng(0).integers(0, 130, 140)
    usual, lowered = (
        every_kind_of_kernel(*(pt.asarray(a, device=d) for a in arrays)) for d in (GPU, limited(**options))
    )
    for expected, actual in zip(usual, lowered, strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected.numpy())


def test_a_grid_beyond_the_limit_takes_several_dispatches():
    x = pt.asarray(floats(10_000), device=limited(max_workgroups=3))
    with counting() as changes:
        negated = -x
    assert changes["dispatches"] > 10
    np.testing.assert_array_equal(negated.numpy(), -floats(10_000))


def test_a_tensor_that_cannot_be_bound_is_refused_but_its_parts_are_not():
    array = floats(10_000)
    x = pt.asarray(array, device=limited(max_binding_bytes=256))
    with pytest.raises(MemoryError, match="bindings"):
        (-x).numpy()
    np.testing.assert_array_equal((-x[-100:]).numpy(), -array[-100:])


def test_operations_share_submissions():
    x = pt.asarray(floats(1000), device=GPU)
    with counting() as changes:
        for _ in range(600):
            x = -x
    assert changes["submissions"] <= 20
    np.testing.assert_array_equal(x.numpy(), floats(1000))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have a second backend")
def test_without_a_driver_the_cpu_works_and_the_gpu_says_why(tmp_path):
    script = """
        import pelton as pt

        try:
            pt.ones(3, device="gpu:0")
        except pt.Error as error:
            print("found no GPU" in str(error), pt.sum(pt.ones(3)).item())
    """
    missing = str(tmp_path / "missing.json")
    assert run_python(script, VK_DRIVER_FILES=missing, VK_ICD_FILENAMES=missing).stdout == "True 3.0\n"
