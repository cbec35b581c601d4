"""maturin, after one more step: it packs a binary or a library, and the wheel has both."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import maturin

prepare_metadata_for_build_wheel = maturin.prepare_metadata_for_build_wheel
get_requires_for_build_wheel = maturin.get_requires_for_build_wheel


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    if sys.platform == "linux":
        build = "cargo build --release --locked --message-format=json -p allocheck-pluggable"
        log = subprocess.run(build.split(), check=True, stdout=subprocess.PIPE).stdout
        files = [
            name for line in log.splitlines() for name in json.loads(line).get("filenames", [])
        ]
        library = next(name for name in files if name.endswith("liballocheck_pluggable.so"))
        shutil.copy(library, Path(__file__).parent / "allocheck")
    return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))
