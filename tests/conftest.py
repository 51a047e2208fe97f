import signal
from contextlib import suppress

import pelton as pt

# A shell starts a background job with Ctrl-C ignored, and the tests that send it would then wait forever.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tests/conformance runs")


def pytest_runtest_setup():
    """A late error that one test has provoked and not read is not the next one's."""
    for device in pt.providers.get("cpu").devices:
        with suppress(Exception):
            pt.sync(device)
