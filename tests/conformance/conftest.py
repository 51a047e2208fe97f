import pytest

import pelton as pt


def eager(function, *operands):
    results = function(*operands)
    pt.sync()
    return results


@pytest.fixture(scope="session", params=[eager], ids=lambda runner: runner.__name__)
def run(request):
    """Calls a function of tensors. Another way of running them, compiled or on a device, is one more parameter."""
    return request.param
