import signal

import pytest

import gpus
import pelton as pt

# A shell starts a background job with Ctrl-C ignored, and the tests that send it would then wait forever.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tests/conformance and tests/gpu run")


def pytest_configure(config):
    if config.option.device != "cpu":
        gpus.GPU = config.option.device


@pytest.fixture(autouse=True)
def _no_late_error_goes_unseen():
    """A test that provokes a late error must read it."""
    yield
    for device in pt.providers.get("cpu").devices:
        pt.sync(device)
    pt._core.raise_unseen()
