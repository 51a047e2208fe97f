"""The examples that need no download."""

import re
import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_digits_network_reaches_97_percent(capsys):
    runpy.run_path(str(EXAMPLES / "digits_cnn.py"), run_name="__main__")
    assert float(re.search(r"held-out accuracy: (\S+)%", capsys.readouterr().out)[1]) >= 97
