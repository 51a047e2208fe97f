import signal

# A shell starts a background job with Ctrl-C ignored, and the tests that send it would then wait forever.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tests/conformance runs")
