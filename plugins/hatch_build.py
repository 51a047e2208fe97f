"""Builds a provider's library with Cargo for its wheel. It is no extension module, so one wheel suits every Python."""

import json
import subprocess
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CargoHook(BuildHookInterface):
    def initialize(self, version, build_data):
        crate = self.metadata.name
        package = crate.replace("-", "_")
        command = ["cargo", "build", "--release", "--locked", "-p", crate, "--message-format=json-render-diagnostics"]
        output = subprocess.run(command, cwd=self.root, check=True, stdout=subprocess.PIPE, text=True).stdout
        files = [Path(file) for line in output.splitlines() for file in json.loads(line).get("filenames", [])]
        (library,) = (
            file
            for file in files
            if file.stem.removeprefix("lib") == package and file.suffix in (".so", ".dylib", ".dll")
        )
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["force_include"][str(library)] = f"{package}/{library.name}"
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
