"""What the environment chooses as a process starts, and what it does not."""

import os
import subprocess
import sys

import pytest

import pelton as pt


def run(code, **environment):
    command = [sys.executable, "-c", f"import pelton as pt; {code}"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)


def test_the_environment_chooses_blocking_and_the_instruction_set():
    code = "print((pt.ones((2048, 512)) @ pt.ones((512, 512))).is_ready(), pt.build_info()['isa'])"
    done = run(code, PELTON_BLOCKING="1", PELTON_ISA="portable")
    assert (done.returncode, done.stdout, done.stderr) == (0, "True portable\n", "")
    assert 'PELTON_ISA is "sse9", but this processor runs only: portable' in run("", PELTON_ISA="sse9").stderr


def test_an_unknown_device_is_never_the_cpu():
    assert pt.devices()[0] == pt.Device("cpu") == pt.ones(1).device
    with pytest.raises(RuntimeError, match="no device 'tpu:0': there is no provider 'tpu'"):
        pt.ones(1, device="tpu:0")
