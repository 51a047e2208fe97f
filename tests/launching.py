import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def launch(folder, count, *functions, **environment):
    """Runs functions of distributed/ranks.py as a job, and gives its status and output. A hang fails the test."""
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    launcher = [mpiexec, "-n", str(count)] if count > 1 else []
    command = [*launcher, sys.executable, "-u", HERE / "distributed" / "ranks.py", *functions]
    paths = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": paths} | environment
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=folder, env=environment, text=True, **streams) as job:
        try:
            output = job.communicate(timeout=180)[0]
        except subprocess.TimeoutExpired:
            job.terminate()
            pytest.fail(f"the job hangs:\n{job.communicate()[0]}")
    return job.returncode, output
