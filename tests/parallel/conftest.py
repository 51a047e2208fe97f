import faulthandler

import pytest


@pytest.fixture(autouse=True)
def never_hangs():
    faulthandler.dump_traceback_later(180, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()
