"""The pins of each build, and what changed in an image: for people and for scripts."""

from collections.abc import Iterator, Sequence
from typing import Any

from click import style
from msgspec.structs import asdict

from testyard.core.model.units import count, some_of
from testyard.core.report.text import one_line
from testyard.stack.inventory import Stack
from testyard.stack.live import Installed
from testyard.stack.revisions import ImageChange, ImageDifference


def stack_lines(stacks: Sequence[Stack]) -> Iterator[str]:
    for stack in stacks:
        about = _asked_by(stack) if stack.kind == "image" else stack.kind
        yield _heading(stack.name, stack.target, about)
        width = max((len(pin.version) for pin in stack.pins if pin.name != "base"), default=0)
        for pin in stack.pins:
            where = f"{pin.source}{', in the base image' * pin.from_base}"
            yield one_line(f"  {pin.name:<12} {pin.version:<{width}}  {where}")
        yield ""
    if not stacks:
        yield "No Dockerfile, CI job or requirements file pins CUDA, torch or a base image."


def stack_fields(stack: Stack) -> dict[str, Any]:
    pins = [
        {"name": pin.name, "version": pin.version, "from_base": pin.from_base}
        | {"path": one_line(pin.source.path), "line": pin.source.line}
        for pin in stack.pins
    ]
    return {
        "kind": stack.kind,
        "name": one_line(stack.name),
        "dockerfile": one_line(stack.name) if stack.kind == "image" else None,
        "target": stack.target,
        "built_by_ci": stack.built_by_ci,
        "built_by": list(map(one_line, stack.built_by)),
        "pins": pins,
    }


def installed_lines(python: str, installed: Installed) -> Iterator[str]:
    yield style(one_line(f"Installed for {python}"), bold=True)
    cuda = {"torch's cuda": installed.torch_cuda, "driver": installed.driver}
    for name, version in ({"python": installed.python} | installed.packages | cuda).items():
        yield one_line(f"  {name:<12} {version or 'none'}")
    yield ""


def difference_lines(differences: Sequence[ImageDifference]) -> Iterator[str]:
    for one in differences:
        yield _heading(one.dockerfile, one.target, _asked_by(one))
        yield from map(_change_line, one.changes)
        if one.rebuilt_from:
            yield one_line(f"  The layers from {one.rebuilt_from} on are built anew.")
        yield ""
    in_ci = sum(one.built_by_ci for one in differences)
    summary = f"{count(len(differences), 'build')} changed; CI runs {in_ci or 'none'} of them."
    yield summary if differences else "No image changed."


def difference_fields(difference: ImageDifference) -> dict[str, Any]:
    rebuilt = difference.rebuilt_from
    return {
        "dockerfile": one_line(difference.dockerfile),
        "target": difference.target,
        "built_by_ci": difference.built_by_ci,
        "built_by": list(map(one_line, difference.built_by)),
        "rebuilt_from": rebuilt and {"path": one_line(rebuilt.path), "line": rebuilt.line},
        "changes": [asdict(one) | {"name": one_line(one.name)} for one in difference.changes],
    }


def _heading(name: str, target: str | None, about: str) -> str:
    title = f"{name}, stage {target}" if target else name
    return f"{style(one_line(title), bold=True)}  ({about})"


def _asked_by(build: Stack | ImageDifference) -> str:
    listed = one_line(some_of(build.built_by, 1)) if build.built_by else "its defaults"
    return f"built by CI: {listed}" if build.built_by_ci else f"not built by CI: {listed}"


def _change_line(change: ImageChange) -> str:
    before, after = (one_line(value or '""', 300) for value in (change.before, change.after))
    if change.before is None:
        sign, value = style("+", fg="green"), after
    elif change.after is None:
        sign, value = style("-", fg="red"), before
    else:
        sign, value = style("~", fg="yellow"), f"{before} -> {after}"
    return f"  {sign} {change.kind:<4} {one_line(change.name)}: {value}"
