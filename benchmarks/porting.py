"""Times the PyTorch programs in benchmarks/programs, whole, as they are and with only their imports changed."""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*.py"))


def ported(source: str) -> str:
    source = re.sub(r"^import torch$", "import pelton.torch as torch", source, flags=re.M)
    return re.sub(r"^(import|from) torch\b", r"\1 pelton.torch", source, flags=re.M)


def run(source: str, *arguments: str) -> tuple[float, str]:
    """The seconds that a new process takes for it, and the last line that it prints."""
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", source, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - began, done.stdout.splitlines()[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(path.stem for path in PROGRAMS))
    names = parser.parse_args().names
    print("The seconds in brackets are those of a run with 3 steps. The last ratio leaves them out.")
    for path in (path for path in PROGRAMS if path.stem in names or not names):
        sources = {"PyTorch": path.read_text(), "Pelton": ported(path.read_text())}
        times = [(run(source, "3")[0], *run(source)) for source in sources.values()]
        for name, (start, whole, outcome) in zip(sources, times, strict=True):
            print(f"{path.stem:12}{name:8}{whole:6.1f} s ({start:.1f})   {outcome}")
        (their_start, theirs, _), (start, ours, _) = times
        print(
            f"{path.stem:12}{theirs / ours:.2f} and {(theirs - their_start) / (ours - start):.2f} times as fast",
            flush=True,
        )


if __name__ == "__main__":
    main()
