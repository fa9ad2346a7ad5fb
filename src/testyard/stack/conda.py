"""Conda's package specifications, and the environment files that list them."""

import posixpath
import re

from msgspec.structs import replace
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from testyard.stack.environment import Install, Package
from testyard.stack.files import FileSystem
from testyard.stack.requirements import RequirementFiles
from testyard.stack.text import Text
from testyard.stack.yaml_values import items, mapping, read_yaml, scalar, strings

_TORCH = ("pytorch", "pytorch-gpu", "pytorch-cpu")
_CUDA = (
    *("pytorch-cuda", "cuda-version", "cudatoolkit", "cudatoolkit-dev"),
    *("cuda", "cuda-toolkit", "cuda-nvcc", "cuda-compiler"),
)
_SELECTOR = re.compile(r"#\s*\[([^#]*)\]\s*$")


def parse_spec(text: Text, is_constraint: bool = False) -> Package | None:
    """As `pytorch::pytorch=2.5.1=*cuda*`. The name is the one that pip knows torch by."""
    found = re.match(r"(?:(?P<channel>\S+)::)?(?P<name>\w[\w.-]*+)(?![/:])", text)
    if not found:
        return None
    rest, brackets = text.cut(found.end()).around("[")
    split = re.search(r"(?<=[\w*])(?:=|\s+)(?=[\w*])", rest)
    parts = {"version": rest.cut(0, split.start() if split else None).trimmed()}
    parts |= {"build": rest.cut(split.end()).trimmed()} if split else {}
    parts |= {"channel": text.group(found, "channel")} if found["channel"] else {}
    for pair in re.finditer(r"""\b(\w++)\s*=\s*(?:["']([^"']*)|([^,\]\s]+))""", brackets or ""):
        parts[pair[1]] = (brackets or Text()).group(pair, pair.lastindex or 0)
    name, version = canonicalize_name(found["name"]), parts["version"]
    is_cpu = name == "pytorch-cpu"
    return Package(
        "torch" if name in _TORCH else name,
        text,
        _specifier(version) if text.known else None,
        version.source if version else text.at(0),
        is_constraint=is_constraint,
        index=parts.get("channel"),
        build=Text("cpu", text.at(0)) if is_cpu else parts.get("build"),
        is_conda=True,
    )


def _specifier(version: str) -> SpecifierSet | None:
    """`=2.5` admits 2.5.1, but `==2.5` and a bare `2.5` do not. Alternatives are unknown."""
    parts = []
    for part in re.sub(r"\s", "", version).split(","):
        found = re.fullmatch(r"([<>=!~]*)(\d[\w.]*?)(\.?\*)?", part)
        if not found:
            parts += [part] if part.strip("=*") else []
            continue
        operator, number, is_series = found[1], found[2], bool(found[3]) or found[1] == "="
        if operator in ("", "=", "==", "!="):
            operator = "!=" if operator == "!=" else "=="
            number += ".*" if is_series and number.count(".") < 2 else ""
        parts.append(operator + number)
    try:
        return SpecifierSet(",".join(parts))
    except InvalidSpecifier:
        return None


def series_of(package: Package) -> Text | None:
    """The major and minor version that it is held to, or only the major."""
    parts = {one.operator: one.version for one in package.specifier or ()}
    held = parts.get("==") or parts.get("~=", "").rpartition(".")[0]
    low, high = (re.findall(r"\d+", parts.get(one, "")) for one in (">=", "<"))
    if not held and low and high:  # `pixi add` writes >=12.8,<13
        (major, minor), upper = map(int, [*low, 0][:2]), tuple(map(int, [*high, 0][:2]))
        if upper <= (major + 1, 0):
            held = f"{major}.{minor}" if upper == (major, minor + 1) else str(major)
    found = re.match(r"\d+(\.\d+)?", held)
    return found and Text(found[0], package.source)


def python_of(packages: list[Package]) -> Text | None:
    held = (series_of(one) for one in packages if one.name == "python")
    return next((one for one in held if one and "." in one), None)


def cudas_of(install: Install) -> list[tuple[Package, Text]]:
    """The packages that state the CUDA of a conda environment, each with its version."""
    named = (one for one in install.packages if one.is_conda and one.name in _CUDA)
    return [(one, version) for one in named if (version := series_of(one))]


def on_channels(packages: list[Package], channels: list[Text]) -> list[Package]:
    """Marks those from PyTorch's own channel, unless conda-forge may serve them instead."""
    if "pytorch" not in channels or any("conda-forge" in one for one in channels):
        return packages
    own, channel = ("torch", "torchvision", "torchaudio"), Text("pytorch")
    return [replace(v, index=v.index or channel) if v.name in own else v for v in packages]


def is_environment_file(content: str) -> bool:
    return re.search(r"""(?m)^ ?["']?dependencies["']? *:""", content) is not None


def read_environment(fs: FileSystem, path: str, blank: Install) -> list[Install]:
    """Conda installs its own packages, and then hands the `pip` list to `pip install -U`."""
    text = fs.read(path) or Text()
    top = mapping(read_yaml(text))
    listed = items(top.get("dependencies"))
    # conda-lock and unidep take a comment such as `# [osx]` to limit a line to a platform.
    selectors = ((line, _SELECTOR.search(line)) for line in text.lines())
    elsewhere = {line.at(0) for line, found in selectors if found and not _is_for_linux(found[1])}
    specs = (parse_spec(one) for one in strings(listed) if one.at(0) not in elsewhere)
    packages = on_channels(list(filter(None, specs)), strings(top.get("channels")))
    place = blank.place[0] or scalar(top.get("name")), *blank.place[1:]
    conda = replace(blank, packages=packages, place=place, python=python_of(packages))
    pip = replace(conda, packages=[], indexes=list(blank.indexes), missing=[], included=set())
    lines = (line for one in listed for line in strings(mapping(one).get("pip")))
    files = RequirementFiles(fs, pip, {})
    for line in (line for line in lines if line.at(0) not in elsewhere):
        files.add(line, posixpath.dirname(path))
    return [replace(conda, indexes=[]), pip]


def _is_for_linux(selector: str) -> bool:
    names = re.findall(r"\b(?:not +)?(?:linux|unix|osx|macos|win)", selector)
    return not names or any(one.startswith("not") != one.endswith(("nux", "nix")) for one in names)
