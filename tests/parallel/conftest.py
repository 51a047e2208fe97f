import faulthandler
from contextlib import suppress

import pytest

import pelton as pt


@pytest.fixture(autouse=True)
def never_hangs():
    faulthandler.dump_traceback_later(180, exit=True)
    yield
    # A failure that a test has provoked in several shards is not the next one's.
    for device in pt.parallel.cpu_devices(5):
        with suppress(Exception):
            pt.sync(device)
    faulthandler.cancel_dump_traceback_later()
