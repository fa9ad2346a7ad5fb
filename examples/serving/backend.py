"""Builds the wheel with the standard library alone, so that installing needs no network."""

import zipfile
from pathlib import Path

SOURCE = Path(__file__).resolve().parent / "src"
INFO = {
    "METADATA": "Metadata-Version: 2.1\nName: toyserve\nVersion: 1.0\n",
    "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "RECORD": "",
}


def build_wheel(folder, config_settings=None, metadata_directory=None):
    modules = SOURCE.rglob("*.py")
    return _pack(folder, {str(one.relative_to(SOURCE)): one.read_text() for one in modules})


def build_editable(folder, config_settings=None, metadata_directory=None):
    return _pack(folder, {"toyserve.pth": str(SOURCE)})


def _pack(folder, files):
    path = Path(folder, "toyserve-1.0-py3-none-any.whl")
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
        for name, text in INFO.items():
            wheel.writestr(f"toyserve-1.0.dist-info/{name}", text)
    return path.name


if __name__ == "__main__":
    print(build_wheel("dist"))
