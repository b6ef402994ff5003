"""Stops an installation where ortsweep cannot run. pip would only say that it finds no version of the compiler."""

import platform
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PlatformCheck(BuildHookInterface):
    """Runs before a wheel is built, and so also under `pip install`."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if (found := f"{platform.system()} {platform.machine()}") != "Linux x86_64":
            raise SystemExit(f"ortsweep needs Linux on x86-64, and this is {found}. See docs/environments.md.")
