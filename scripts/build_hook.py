"""Has pip build libepmesh.so, and put it into the Python package."""

import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class LibraryHook(BuildHookInterface):  # type: ignore[misc, unused-ignore]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            sys.exit(f"epmesh runs on Linux, not on {sys.platform}")
        # The package uses ctypes, so one wheel serves every Python.
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
        build_data["pure_python"] = False

        self.scratch = tempfile.TemporaryDirectory()
        if version == "editable":
            directory = Path(self.root, "python", "epmesh")
        else:
            directory = Path(self.scratch.name)
            build_data["force_include"][str(directory / "libepmesh.so")] = "epmesh/libepmesh.so"
        if subprocess.run(["bash", Path(self.root, "scripts", "libepmesh"), directory], check=False).returncode != 0:
            sys.exit("epmesh's library could not be built, for the reason above. A wheel from `make wheel` needs neither Go nor UCX.")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
