"""Reads the stages from the maps in `jenkins/L0_Test.groovy`."""

import re
from collections.abc import Iterator, Sequence

from testyard.core.model.errors import Source, UsageError
from testyard.importers.tensorrt_llm.groovy import Assignment, Item, Script
from testyard.importers.tensorrt_llm.rows import ARM, MAX_COUNT, X86, Row

# Each revision has its own few, such as x86SlurmTestConfigs and multiNodesSBSAConfigs.
_TEST_MAPS = r"\w+TestConfigs|multiNodes\w*Configs"
_SANITY_MAPS = r"(?:x86|aarch64)SanityCheckConfigs"
_DOCS_MAPS = "docBuildConfigs"
# Whatever matches these, and has not been read, may be a stage that would be lost.
_STAGE_LIKE = (
    r'\[\s*""\s*,\s*""\s*,\s*\w+\s*,\s*\w',  # a platform, a list, a shard and a count
    r"\[(?!\s*\d)[^][,]+,[^][,]+,\s*\d+\s*,\s*\d",  # the same, with other values computed
    r'[")]\s*:\s*\[\s*\w+\s*,\s*\{',  # a name, a pod and a closure, as the docs build has
    r"(?<!def )\bbuildStageConfigs\s*\(",
    rf"\b(?:{_TEST_MAPS}|{_SANITY_MAPS}|{_DOCS_MAPS})"
    r"(?:(?:\[[^]\n]*\]|\.\w+|\.\"\")?\s*(?:\+?=(?![=~])|<<)|\.put)",
)


def read_maps(text: str, name: str) -> tuple[list[Row], list[Source]]:
    """The rows, and the places that define stages in a way that only Groovy could follow."""
    script = Script(text, name)
    found = [*_test_rows(script)]
    if not any(isinstance(one, Row) for one in found):
        fix = 'It should hold maps such as x86TestConfigs = ["NAME": [...]]. Or give --stages FILE.'
        raise UsageError("no stage map found", fix, Source(name))
    found += [*_docs_rows(script), *_sanity_rows(script)]
    rows = [one for one in found if isinstance(one, Row)]
    places = [one for one in found if isinstance(one, Source)] + script.continuations()
    places += (source for pattern in _STAGE_LIKE for source in script.unseen(pattern))
    return rows, sorted(set(places), key=lambda source: source.line)


def _cpu(assignment: Assignment) -> str:
    return ARM if "SBSA" in assignment.name or ARM in assignment.name else X86


def _entries(script: Script, assignment: Assignment) -> list[Item]:
    """Anything but a literal is one entry that cannot be read, unless it only filters the map."""
    if assignment.function == "":
        return [one for one in script.items(assignment) if one.parts != [None]]  # [:] is empty
    rest = script.rest_of_line(assignment)
    only_filters = assignment.name in rest and not re.search(r"\+|<<|\.plus\b", rest)
    return [] if only_filters and not assignment.extends else [Item(assignment.source)]


def _test_rows(script: Script) -> Iterator[Row | Source]:
    for assignment in script.assignments(_TEST_MAPS):
        if assignment.function == "buildStageConfigs":
            yield from _generated(assignment, script.items(assignment))
        else:
            yield from (_entry(assignment, item) for item in _entries(script, assignment))


def _entry(assignment: Assignment, item: Item) -> Row | Source:
    values = [one.value for one in item.items]
    # Where the Slurm maps count nodes, the Kubernetes map has a flag.
    sidecars = values[5] if len(values) > 5 else None
    if isinstance(sidecars, bool):
        del values[5:]
    defaults = [1, 2 if assignment.name.startswith("multiNodes") else 1]
    fields = [item.key, *values[:6], *defaults[max(0, len(values) - 4) :]]
    return _row(assignment, item.source, fields, sidecars is True)


def _generated(assignment: Assignment, arguments: list[Item]) -> Iterator[Row | Source]:
    match [argument.value for argument in arguments[:6]]:
        case [str(stem), str(platform), str(tests), int(count), int(gpus), int(nodes)]:
            for index in range(1, min(count, MAX_COUNT) + 1):
                fields = [f"{stem}-{index}", platform, tests, index, count, gpus, nodes]
                yield _row(assignment, assignment.source, fields)
        case _:
            yield assignment.source


def _row(
    assignment: Assignment, source: Source, fields: Sequence[object], sidecars: bool = False
) -> Row | Source:
    if any(isinstance(one, bool) for one in fields):  # which `int()` below would take for a count
        return source
    match fields:
        case [str(name), str(platform), str(tests), int(index), int(count), int(gpus), int(nodes)]:
            return Row(
                name=name,
                source=source,
                platform=platform,
                list=tests,
                index=index,
                count=count,
                gpus=gpus,
                nodes=nodes,
                sidecars=sidecars,
                known_cpu=_cpu(assignment),
            )
    return source


def _docs_rows(script: Script) -> Iterator[Row | Source]:
    for assignment in script.assignments(_DOCS_MAPS):
        for item in _entries(script, assignment):
            yield Row(name=item.key, source=item.source) if item.key else item.source


def _sanity_rows(script: Script) -> Iterator[Row | Source]:
    for assignment in script.assignments(_SANITY_MAPS):
        for item in _entries(script, assignment):
            match [item.key, *(one.value for one in item.items)]:
                case [str(variant), _, str(gpu_type), *_]:
                    yield Row(
                        name=f"{gpu_type}-PackageSanityCheck-{variant}",
                        source=item.source,
                        list="l0_sanity_check",
                        known_cpu=_cpu(assignment),
                    )
                case _:
                    yield item.source
