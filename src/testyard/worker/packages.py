"""The packages of the running interpreter. Also runs as a script, in any interpreter."""

from __future__ import annotations

import json
import os
import re
import sys


def installed_packages() -> dict[str, str]:
    """From the names of the metadata folders, since reading each takes seconds on NFS."""
    packages: dict[str, str] = {}
    for folder in sys.path:
        for name in (
            os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else ()
        ):
            if found := re.fullmatch(r"([^-]+)-([^-]+)(-py.*)?\.(dist|egg)-info", name):
                packages.setdefault(re.sub(r"[_.]+", "-", found[1]).lower(), found[2])
    return packages


if __name__ == "__main__":
    print(json.dumps({"python": sys.version, **installed_packages()}, sort_keys=True))
