import pytest

import pelton as pt
from conformance.harness import is_supported


@pytest.fixture(scope="module", autouse=True)
def on_the_device(pytestconfig):
    with pt.default_device(pytestconfig.getoption("device")):
        yield


@pytest.fixture(autouse=True)
def only_supported_dtypes(request):
    dtype = getattr(request.node, "callspec", None) and request.node.callspec.params.get("dtype")
    if dtype and not is_supported(dtype):
        pytest.skip(f"{pt.get_default_device()} does not support {dtype}")


def tensors_in(results):
    if isinstance(results, tuple | list):
        return [tensor for result in results for tensor in tensors_in(result)]
    return [results] if isinstance(results, pt.Tensor) else []


def eager(function, *operands):
    results = function(*operands)
    pt.sync()
    assert {result.device for result in tensors_in(results)} <= {pt.get_default_device()}
    return results


def compiled(function, *operands):
    return eager(pt.jit(function), *operands)


@pytest.fixture(scope="session", params=[eager, compiled], ids=lambda runner: runner.__name__)
def run(request):
    """Calls a function of tensors."""
    return request.param
