"""GitLab's pipelines: each job, with what it extends, in each cell of its matrix."""

import re

from testyard.core.model.errors import Source
from testyard.stack.ci.jobs import MAX_CELLS, CiJob, Discovered, cell_name, cell_setups, product
from testyard.stack.files import CHECKOUT
from testyard.stack.settings import merged
from testyard.stack.shell.words import Expander
from testyard.stack.text import Text, joined
from testyard.stack.yaml_values import Node, items, mapping, read_yaml, scalar, scalars

_PIPELINES = r"^\.gitlab-ci\.ya?ml$|^\.gitlab/.*\.ya?ml$"


def read_pipelines(found: Discovered) -> None:
    repository = found.repository
    definitions: dict[str, Node] = {}
    sources: dict[str, Source] = {}
    paths = repository.named(_PIPELINES)
    for path in paths:  # grows with what they include
        with repository.reading(Source(path)):
            text = repository.text(path)
            top = mapping(read_yaml(text))
            definitions = merged(definitions, top)
            sources |= {key[1]: text.at(key.start()) for key in re.finditer(r"(?m)^(\S+):", text)}
            for one in items(top.get("include")):
                name = scalar(mapping(one).get("local", one)).lstrip("/")
                paths += [name] if name in repository.paths and name not in paths else []
    resolved: dict[str, dict[str, Node]] = {}
    for name, source in sources.items():
        if not name.startswith(".") and name != "default":
            with repository.reading(source):
                shared = {"variables": definitions.get("variables", {})}
                job = merged(mapping(definitions.get("default")), shared)
                job = merged(job, _extended(name, definitions, resolved))
                if "script" in job:
                    _read_job(found, name, source, job)


def _extended(
    name: str, definitions: dict[str, Node], resolved: dict[str, dict[str, Node]]
) -> dict[str, Node]:
    if name not in resolved:
        resolved[name] = own = mapping(definitions.get(name))  # which ends a cycle
        base: dict[str, Node] = {}
        for parent in items(own.get("extends")):
            base = merged(base, _extended(scalar(parent), definitions, resolved))
        resolved[name] = merged(base, own)
    return resolved[name]


def _read_job(found: Discovered, name: str, source: Source, definition: dict[str, Node]) -> None:
    rows = items(mapping(definition.get("parallel")).get("matrix")) or [{}]
    cells = [c for row in rows for c in product({k: items(v) for k, v in mapping(row).items()})]
    parts = [one for key in ("before_script", "script") for one in items(definition.get(key))]
    script = joined((scalar(line) for part in parts for line in items(part)), "\n")
    for cell in cells[:MAX_CELLS]:
        env = {"CI_PROJECT_DIR": Text(CHECKOUT)}
        for key, value in (mapping(definition.get("variables")) | scalars(cell)).items():
            raw = scalar(mapping(value).get("value", value))
            env[key] = Expander((scalars(cell) | env).get).word(raw, quotes=False)
        label, image = cell_name(name, cell), definition.get("image")
        found.setups += cell_setups(label, cell)
        job = CiJob(found, label, source, by_ci=True)
        job.environment.base = Expander(env.get).word(scalar(mapping(image).get("name", image)))
        job.shell(env).run(script)
        job.finish()
