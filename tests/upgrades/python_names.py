"""The package's public names, each with how it can be called."""

import ast
import enum
import importlib
import inspect
import pkgutil
from inspect import Parameter
from pathlib import Path

import testyard

# Programs, and the commands, which are pinned by their flags.
NOT_IMPORTED = ("__main__", ".migrations", "cli.commands.")


def python_names():
    for found in pkgutil.walk_packages(testyard.__path__, "testyard."):
        if not any(part in found.name for part in NOT_IMPORTED):
            module = importlib.import_module(found.name)
            for name in defined_in(ast.parse(Path(module.__file__).read_text())):
                yield from described(f"{found.name}:{name}", getattr(module, name))


def defined_in(tree):
    for node in tree.body:
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        names = [getattr(node, "name", "_")] + [getattr(one, "id", "_") for one in targets]
        yield from (name for name in names if not name.startswith("_"))


def described(name, value):
    yield name + parameters_of(value)
    if inspect.isclass(value) and value.__module__ == name.partition(":")[0]:
        given = parameters_of(value).replace("=", "").strip("()").split(", ")
        for member in (
            one for one in vars(value) if not one.startswith(("_", "pytest_")) and one not in given
        ):
            yield f"{name}.{member}{parameters_of(getattr(value, member, None))}"


def parameters_of(value):
    is_ours = getattr(value, "__module__", "").startswith("testyard")
    if not (is_ours and (inspect.isclass(value) or inspect.isroutine(value))):
        return ""
    if isinstance(value, enum.EnumType) or getattr(value, "_is_protocol", False):
        return ""
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # an exception that takes anything
        return ""
    words = []
    for one in parameters:
        if one.kind is Parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        if one.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            words.append(one.name + "=" * (one.default is not Parameter.empty))
    return f"({', '.join(words)})"


def still_works(line):
    """Whether each call that the line allows is allowed today."""
    name, bracket, old = line.removesuffix(")").partition("(")
    try:
        new = parameters_of(pkgutil.resolve_name(name)).strip("()")
    except (ImportError, AttributeError):
        return False
    if not bracket:
        return True
    olds, news = ([word for word in text.split(", ") if word] for text in (old, new))

    def by_position(words):
        return [word.rstrip("=") for word in words[: [*words, "*"].index("*")]]

    return (
        by_position(news)[: len(by_position(olds))] == by_position(olds)
        and all(word in news or f"{word}=" in news for word in olds if word != "*")
        and all(word.endswith("=") or word in (*olds, "*") for word in news)
    )
