import pytest

import pelton as pt


def eager(function, *operands):
    results = function(*operands)
    pt.sync()
    return results


def compiled(function, *operands):
    return eager(pt.jit(function), *operands)


@pytest.fixture(scope="session", params=[eager, compiled], ids=lambda runner: runner.__name__)
def run(request):
    """Calls a function of tensors. Another way of running them, on a device say, is one more parameter."""
    return request.param
