"""Finds the repository's serving configs, and the cases that stages, lists and targets name.

`testyard.features` keeps one `ServingConfigs` for each config. The rest of this package asks it for
cases, engines and `[perf]`, and it reads each file once, with `cases.py`.
"""

import ast
import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from testyard.core.config.files import is_usable_glob, read_text, shown
from testyard.core.config.project import ProjectConfig
from testyard.core.model.errors import Source, UsageError, suggest
from testyard.core.model.stage import Entry, Stage, in_project
from testyard.serving.cases import Case, read_cases
from testyard.serving.document import MAX_BYTES, YamlDocument
from testyard.serving.settings import Engine, Perf, read_engines, read_perf

_TEST_ID = re.compile(r"(?:.*::test_e2e\[)?((?:dis)?aggr?)(?:_upload)?(-[^\[\]/]+?)\]?")
_SHAPE = re.compile(r"""^["']?(server_configs|worker_config)["']? *:""", re.MULTILINE)
_NOT_SOURCE = {"node_modules", "site-packages", "__pycache__", "3rdparty"}
_TABLE = "MODEL_PATH_DICT"
_HARNESS = "tests/integration/defs/perf/test_perf_sanity.py"
_MODEL_TABLES = ("tests/integration/defs/perf/_model_paths.py", _HARNESS)


def name_in(test_id: str) -> str | None:
    """Of the case that one of TensorRT-LLM's test ids names, whole or as its bracket holds it."""
    found = _TEST_ID.fullmatch(test_id)
    return found[1] + found[2] if found else None


class ServingConfigs:
    def __init__(self, config: ProjectConfig) -> None:
        self.project = config
        self._cases: dict[str, list[Case]] = {}
        self.preferred: list[str] = []  # files that an id means, wherever they are
        self.documents: dict[str, YamlDocument] = {}

    @cached_property
    def engines(self) -> dict[str, Engine]:
        return read_engines(self.project.document)

    @cached_property
    def perf(self) -> Perf:
        return read_perf(self.project.document, self.engines)

    def engine_name(self, stage: Stage) -> str:
        return stage.engine or self.perf.engine

    def cases(self, name: str) -> list[Case]:
        """Of one file, in every mode."""
        if name not in self._cases:
            self._cases[name] = read_cases(self._document(name), self._document)
        return self._cases[name]

    def _document(self, name: str) -> YamlDocument:
        if name not in self.documents:
            self.documents[name] = YamlDocument(read_text(self.project.file(name), name), name)
        return self.documents[name]

    def matching(self, line: Entry) -> Iterator[Case]:
        """The cases that a line of a stage's `benchmarks` names."""
        pattern, _, key = line.id.partition("::")
        paths = [path] if (path := self.project.file(pattern)).is_file() else self._glob(pattern)
        if not paths:
            fix = "Give it relative to testyard.toml."
            raise UsageError(f"no serving config matches {pattern!r}", fix, line.source)
        for path in paths:
            yield from self.chosen(os.path.relpath(path, self.project.root), key, line.source)

    def _glob(self, pattern: str) -> list[Path]:
        return self.project.expand((pattern,)) if is_usable_glob(pattern) else []

    def chosen(self, file: str, key: str, source: Source | None = None) -> list[Case]:
        """Without a key: each server of an aggregated file, or else e2e if the file has it."""
        cases = self.cases(file)
        if not key:
            default = [one for one in cases if one.mode in ("aggregated", "e2e")]
            return default or cases[-1:]
        if found := [one for one in cases if one.key == key]:
            return found
        fix = suggest(key, (one.key for one in cases))
        raise UsageError(f"{file} has no case {key!r}", fix, source)

    def case_of(self, entry: Entry, stage: Stage) -> Case | None:
        """None for a pytest test, which an id whose config is not here remains."""
        if stage.benchmarks:
            file, _, key = entry.id.rpartition("::")
            return self.chosen(file, key)[0]
        is_id = entry.may_name_benchmark and not entry.args
        found = self.named(entry.id, entry.source) if is_id else []
        return found[0] if len(found) == 1 else None

    def named(self, test_id: str, source: Source | None = None) -> list[Case]:
        """By one of TensorRT-LLM's ids. Several if it names a whole file, or several servers."""
        words = (name_in(test_id) or "").split("-")
        is_mode = len(words) > 2 and words[1] in ("e2e", "gen_only", "ctx_only")
        splits = [("-".join(words[2:]), words[1])] if is_mode else []
        ends = range(len(words), 1, -1) if words[0] == "aggr" else ()
        splits += [("-".join(words[1:end]), "-".join(words[end:])) for end in ends]
        for stem, keys in splits:
            if file := self._file_of(stem, source):
                return [case for key in keys.split(",") for case in self.chosen(file, key, source)]
        return []

    def knows(self, line: Entry) -> bool:
        """Whether a line of a list or a waiver names cases, by their id or by their file."""
        file, _, key = line.id.partition("::")
        with contextlib.suppress(UsageError):
            if file.endswith((".yaml", ".yml")):
                return bool(self.chosen(file, key))
            return line.may_name_benchmark and len(self.named(line.id)) == 1
        return False

    def target(self, text: str) -> str | None:
        """The listed entry, relative to the project, that a case's name or test id means."""
        name, found = name_in(text), {}
        for stage in self.project.stages if name else ():
            with contextlib.suppress(UsageError):
                for entry in self.project.entries(stage):
                    case = self.case_of(entry, stage)
                    if case and case.name == name:
                        found[entry.id] = in_project(entry.id, stage.root_of_test(entry.id))
        exact = (path for id, path in found.items() if text.endswith(id))
        return next(exact, None) or next(iter(found.values()), None)

    def _file_of(self, stem: str, source: Source | None) -> str | None:
        if named := next((name for name in self.preferred if Path(name).stem == stem), None):
            return named
        found = [name for name in self._by_stem.get(stem, ()) if self._is_config(name)]
        # TensorRT-LLM keeps configs of the same names for another harness.
        found = [name for name in found if "perf-sanity" in name.split("/")] or found
        if len(found) > 1:
            fix = "Say where the configs are, with configs = [...] under [perf]."
            raise UsageError(f"the id could mean {found[0]} or {found[1]}", fix, source)
        return found[0] if found else None

    def all_files(self) -> list[str]:
        found = (name for names in self._by_stem.values() for name in names)
        return sorted(filter(self._is_config, found))

    def _is_config(self, name: str) -> bool:
        if self.perf.configs:
            return True
        with contextlib.suppress(UsageError, OSError):
            path = self.project.file(name)
            is_small = path.is_file() and path.stat().st_size <= MAX_BYTES
            return is_small and bool(_SHAPE.search(read_text(path, name)))
        return False

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        patterns = self.perf.configs
        paths = (path for one in patterns for path in self._glob(one)) if patterns else self._walk()
        found = defaultdict(list)
        for path in dict.fromkeys(paths):
            found[path.stem].append(shown(path, self.project.root))
        return found

    def _walk(self) -> Iterator[Path]:
        for folder, folders, files in os.walk(self.project.root):
            folders[:] = sorted(one for one in folders if one[0] != "." and one not in _NOT_SOURCE)
            yield from (Path(folder, one) for one in files if one.endswith((".yaml", ".yml")))

    def model_folders(self, case: Case) -> tuple[str, ...]:
        """The model's folder below the models' root, if one is named."""
        known = (table.get(case.model) for table in (self.perf.models, self._upstream_models))
        return tuple(filter(None, (*known, case.model_folder)))[:1]

    def predates(self, option: str) -> bool:
        """Whether this is a TensorRT-LLM from before the option, which its servers would refuse."""
        return bool(self._harness) and option not in self._harness

    @cached_property
    def _harness(self) -> str:
        with contextlib.suppress(UsageError):
            return read_text(self.project.file(_HARNESS), _HARNESS)
        return ""

    @cached_property
    def _upstream_models(self) -> dict[str, str]:
        """TensorRT-LLM's own table, which is read and never run."""
        for name in _MODEL_TABLES:
            with contextlib.suppress(UsageError, SyntaxError, ValueError, AttributeError):
                for node in ast.parse(read_text(self.project.file(name), name)).body:
                    if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == _TABLE:
                        return {str(k): str(to) for k, to in ast.literal_eval(node.value).items()}
        return {}
