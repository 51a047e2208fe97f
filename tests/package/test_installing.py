"""Each form of the package installs into a clean environment outside the checkout, and trains there."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")} | {
    # What is tried is that all sources arrive and build. Optimizing them twice more would take many minutes.
    "CARGO_TARGET_DIR": str(ROOT / "target" / "package"),
    "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
    "CARGO_PROFILE_RELEASE_LTO": "off",
    "PYO3_PYTHON": sys.executable,
}


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(_folder=None):
    built = sorted(ROOT.glob("target/wheels/*.whl"))
    assert len(built) == 1, "`make wheel` builds the wheel that is tried here"
    return built[0]


def sdist(folder):
    # Its files all have one old date, so Cargo would take the crates of an earlier run as fresh.
    for fingerprint in ROOT.glob("target/package/release/.fingerprint/pelton-*"):
        shutil.rmtree(fingerprint)
    run(sys.executable, "-m", "maturin", "sdist", "--out", folder, cwd=ROOT)
    (built,) = folder.glob("*.tar.gz")
    return built


def git_url(_folder):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, sdist, git_url])
def test_it_installs_and_runs_the_demo(source, tmp_path):
    home = tmp_path / "environment"
    run(sys.executable, "-m", "venv", home, cwd=tmp_path)
    python, command = (home / ("Scripts" if os.name == "nt" else "bin") / name for name in ("python", "pelton"))
    run(python, "-m", "pip", "install", "--no-compile", source(tmp_path), cwd=tmp_path)

    listed = run(python, "-m", "pip", "list", "--format=freeze", cwd=tmp_path).split()
    installed = {line.partition("==")[0] for line in listed}
    assert installed - {"pip", "setuptools"} == {"chardet", "numpy", "pelton"}
    assert Path(run(python, "-c", "import pelton; print(pelton.__file__)", cwd=tmp_path).strip()).is_relative_to(home)
    (tmp_path / "text.txt").write_text("pelton" * 200)
    printed = run(command, "demo", "text.txt", "--seconds", "0.01", "--length", "5", cwd=tmp_path)
    assert re.search(r"Sample:\s+[pelton]{5}\s*$", printed)


def test_the_wheel_is_small_typed_and_for_any_python():
    assert wheel().stat().st_size < 15e6
    assert "-cp311-abi3-" in wheel().name
    assert sys.platform != "linux" or "manylinux" in wheel().name
    names = zipfile.ZipFile(wheel()).namelist()
    assert {"pelton/py.typed", "pelton/_core.pyi"} <= set(names)
    assert {"LICENSE-MIT", "LICENSE-APACHE"} <= {Path(name).name for name in names}
