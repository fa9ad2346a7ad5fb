"""Hook wrappers are of pluggy's old kind, which pytest 7 may be installed with."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

Wrapper = Generator[None, Any, None]
