import pytest

import pelton as pt


@pytest.fixture(autouse=True)
def seeded_and_clean():
    pt.manual_seed(0)
    yield
    pt.sync()
