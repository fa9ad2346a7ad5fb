"""What pip, uv, conda, pixi, apt, git and the file commands do to an environment."""

import posixpath
import re

from msgspec import Struct
from msgspec.structs import replace
from packaging.utils import canonicalize_name

from testyard.stack.conda import on_channels, parse_spec, read_environment
from testyard.stack.environment import Install, Kind, StackEnvironment
from testyard.stack.files import FileSystem, is_within
from testyard.stack.pixi import Manifest, is_manifest
from testyard.stack.pyproject import Pyproject
from testyard.stack.requirements import FILE_OPTIONS, RequirementFiles, parse_package
from testyard.stack.shell.commands import CONDAS, Arguments, Call
from testyard.stack.text import UNKNOWN, Text, shown

_PIP_OPTIONS = (
    f"{FILE_OPTIONS} -t --target --prefix --root -p --python --trusted-host --cache-dir --timeout"
    " --retries --no-binary --only-binary --platform --python-version --progress-bar -C --proxy"
    " --config-settings --upgrade-strategy --root-user-action --index-strategy --torch-backend"
    " --link-mode --prerelease --extra --group --only-group --no-group --no-extra --override"
    " --no-install-package --no-build-isolation-package --reinstall-package --exclude-newer"
    " --default-timeout --project --directory --global-option --log --src"
)
_CONDA_OPTIONS = "-p --prefix -n --name -c --channel -f --file -r --root-prefix --solver"
_INDEX_VARIABLES = re.compile(r"(PIP|UV)_(\w*INDEX(_URL)?|FIND_LINKS)|UV_TORCH_BACKEND")
_GENERATORS = re.compile(r"python[\d.]*|make|cmake|tar|unzip|uv|poetry|pip-compile|\S*sh|rsync")
_LOOKERS = ("echo", "cat", "grep", "ls", "rm", "chmod", "mkdir", "dirname", "jq", "cut", "printf")


class Programs(Struct):
    environment: StackEnvironment
    fs: FileSystem
    clones: dict[str, str] = {}  # the address, by folder
    patches: dict[str, tuple[str, ...]] = {}  # by address
    configured: list[Text] = []  # indexes in pip's configuration
    activated: str = ""

    def copy(self) -> "Programs":
        own = dict(self.clones), dict(self.patches), list(self.configured), self.activated
        return Programs(self.environment.copy(), self.fs.copy(), *own)

    def observe(self, call: Call) -> None:
        name, args = call.name, call.args
        is_python = re.fullmatch(r"python[\d.]*", name) or args[:2] == ["-m", "pip"]
        if is_python and "-m" in args[:3]:
            name, *args = args[args.index(Text("-m")) + 1 :] or [Text()]
        for word in args if name not in _LOOKERS else ():
            self.fs.used.update(filter(None, [self.fs.origin(call.path(word))]))
        if re.fullmatch(r"pip[\d.]*", name) or (name == "uv" and args[:1] == ["pip"]):
            self._pip(call, Arguments(args[name == "uv" :], _PIP_OPTIONS))
        elif name == "uv" and args[:1] == ["sync"]:
            self._sync(call, Arguments(args, _PIP_OPTIONS))
        elif name in CONDAS:
            self._conda(call, Arguments(args, _CONDA_OPTIONS))
        elif name == "pixi" and args[:1] in (["install"], ["shell-hook"]):
            self._pixi(call, Arguments(args, "-e --environment -m --manifest-path"))
        elif name in ("uv", "venv", "virtualenv", "pyenv"):
            self._python(call, Arguments(args, "-p --python"))
        elif name in ("apt", "apt-get", "dnf", "yum", "microdnf"):
            self._system(Arguments(args, "-o -t"))
        elif name == "git":
            self._git(call, Arguments(args, "-C -c -b -B --branch --depth -j --jobs --filter -o"))
        elif name in ("cp", "mv", "ln"):
            self._copy(call, Arguments(args))
        elif name == "patch":
            self._patch(call, call.folder, Arguments(args, "-p -i -d").all("-i"))
        elif name not in _LOOKERS:
            self._other(call)

    # Python

    def _pip(self, call: Call, options: Arguments) -> None:
        verb, *operands = options.operands or [Text()]
        if verb == "uninstall":
            for name in operands:
                self._remove("pip", canonicalize_name(name))
        elif verb == "config" and operands[:1] == ["set"] and "index-url" in "".join(operands[:2]):
            self.configured += operands[2:]
        elif verb == "install":
            install = self._begin(call, options)
            files = RequirementFiles(self.fs, install, call.env)
            files.follow(options, call.folder, not self.environment.may_generate)
            for key in ("PIP_CONSTRAINT", "UV_CONSTRAINT"):
                for name in call.env.get(key, Text()).pieces():
                    files.read(name, call.folder, False, True)
            for operand in operands:
                if package := parse_package(operand):
                    install.packages.append(package)
                else:
                    self._project(call, install, operand)
            install.upgrades = options.has(
                "-U", "--upgrade", "--force-reinstall", "--reinstall", "-I"
            )
            if not install.upgrades:
                held = self.environment.contents.items()
                install.keeps = {name for (_, name), version in held if version != "removed"}
            self._finish(install)
        else:
            self._other(call)

    def _sync(self, call: Call, options: Arguments) -> None:
        folder = call.path(options.last("--project", "--directory") or ".")
        if lock := self.fs.origin(f"{folder}/uv.lock"):
            self.environment.locks.append(lock)
        if text := self.fs.read(f"{folder}/pyproject.toml"):
            with self.fs.repository.reading(text.at(0)):
                project, install = Pyproject.in_folder(self.fs, folder), self._begin(call, options)
                install.lock, install.upgrades = lock, True  # It fills an environment of its own.
                extras, groups = _synced(project, options)
                project.add_to(install, extras, groups, with_uv=not options.has("--no-sources"))
                left_out = options.all("--no-install-package")
                install.packages = [one for one in install.packages if one.name not in left_out]
                self._finish(install)

    def _conda(self, call: Call, options: Arguments) -> None:
        verb, *words = options.operands[options.operands[:1] == ["env"] :] or [Text()]
        name = options.last("-n", "--name", "-p", "--prefix")
        if verb in ("activate", "create") and (name or words):
            self.activated = _unless_base(name or words[-1])
        if verb not in ("create", "install", "update"):
            return
        self._python(call, options)
        blank = self._begin(call, Arguments([]))
        blank.place = (_unless_base(name), blank.place[1]) if name else blank.place
        if packages := list(filter(None, map(parse_spec, words))):
            packages = on_channels(packages, options.all("-c", "--channel"))
            self._finish(replace(blank, packages=packages, indexes=[]))
        default = [Text("environment.yml")] if options.operands[0] == "env" else []
        for file in options.all("-f", "--file") or default:
            if file.endswith((".yml", ".yaml")) and (text := self.fs.read(call.path(file))):
                with self.fs.repository.reading(text.at(0)):
                    conda, pip = read_environment(self.fs, call.path(file), blank)
                    if name:
                        conda.place = pip.place = blank.place
                    self.environment.pythons.append(conda.python or Text.unknown("python"))
                    self._finish(conda)
                    self._finish(pip)

    def _pixi(self, call: Call, options: Arguments) -> None:
        given = call.path(options.last("-m", "--manifest-path") or ".")
        for path in (given, f"{given}/pixi.toml", f"{given}/pyproject.toml"):
            if (text := self.fs.read(path)) and is_manifest(path, text):
                with self.fs.repository.reading(text.at(0)):
                    lock = self.fs.origin(f"{posixpath.dirname(path)}/pixi.lock")
                    blank = Install(call.source, guards=call.guards, lock=lock)
                    for name in options.all("-e", "--environment") or [Text("default")]:
                        # Of several platforms, only the machine decides which one it installs.
                        if len(installs := Manifest(path, text).installs(name, blank)) == 1:
                            python = installs[0].python or Text.unknown("python")
                            self.environment.pythons.append(python)
                            self._finish(installs[0])
                return

    def _begin(self, call: Call, options: Arguments) -> Install:
        indexes = [*self.configured, *options.all("--torch-backend")]
        if options.has("-i", "--index-url"):
            indexes = []  # it replaces the configured one
        else:
            indexes += [value for k, value in call.env.items() if _INDEX_VARIABLES.fullmatch(k)]
        chosen = options.last("-p", "--python", "-t", "--target", "--prefix")
        program = call.words[0]
        beside = posixpath.dirname(program) if program.known else program
        virtual = chosen or call.env.get("VIRTUAL_ENV") or beside
        pythons = self.environment.pythons
        return Install(
            call.source,
            indexes=[index for index in indexes if index],
            guards=call.guards,
            place=(virtual or self.activated, call.env.get("PATH", "")),
            python=_python_in(call.words[0]) or (pythons[-1] if len(set(pythons)) == 1 else None),
            resolves=not options.has("--no-deps"),
            hides_pypi=call.name == "uv" or bool(self.configured) or "PIP_INDEX_URL" in call.env,
        )

    def _finish(self, install: Install) -> None:
        self.environment.installs.append(install)
        contents = self.environment.contents
        for package in (one for one in install.packages if not one.is_constraint):
            key: tuple[Kind, str] = ("conda" if package.is_conda else "pip", package.name)
            if package.version != "unpinned" or key not in contents:
                indexes = package.index or " ".join(install.indexes)
                builds = re.findall(r"\b(?:cu\d{3}|cpu|rocm[\d.]+)\b", indexes)
                index = f" from {builds[0]}" if builds and package.name.startswith("torch") else ""
                marker = f"; {package.marker}" if package.marker else ""
                contents[key] = package.version + index + marker

    def _project(self, call: Call, install: Install, operand: Text) -> None:
        name, _, extras = operand.partition("[")
        folder = call.path(name)
        if address := self._clone_at(folder):
            commit = self.environment.contents.get(("git", address))
            patches = [f"patched by {patch}" for patch in self.patches.get(address, ())]
            variables = [f"{key}={value.shown}" for key, value in call.prefix.items()]
            about = ", ".join([f"{address} at {commit}", *patches, *variables])
            self.environment.contents["pip", _stem(address)] = about
        elif install.resolves and (text := self.fs.read(f"{folder}/pyproject.toml")):
            with self.fs.repository.reading(text.at(0)):
                project = Pyproject.in_folder(self.fs, folder)
                project.add_to(install, re.findall(r"[\w.-]+", extras), (), call.name == "uv")

    def _python(self, call: Call, options: Arguments) -> None:
        words = options.operands
        named = [word for word in words if word.startswith("python=")]
        if words[:2] == ["python", "install"] or words[:1] == ["global"]:
            named += words[-1:]
        elif words[:1] == ["venv"] or call.name == "virtualenv":
            named += options.all("-p", "--python")
        elif call.name == "uv":
            self._other(call)
        for word in named:
            self.environment.pythons.append(_python_in(word) or Text.unknown("python"))
        self.environment.pythons += filter(None, [_python_in(call.words[0])])

    # The system

    def _system(self, options: Arguments) -> None:
        verb, *names = options.operands or [Text()]
        for word in names:
            name, version = word.around("=")
            if verb == "install":
                self.environment.contents["apt", name.shown] = shown(version or "unpinned")
                if found := re.match(r"cuda-(?:toolkit|nvcc|minimal-build|compiler)-(.+)", name):
                    self.environment.toolkits.append(name.group(found, 1))
            elif verb in ("remove", "purge", "autoremove"):
                self._remove("apt", name.shown)

    def _remove(self, kind: Kind, name: str) -> None:
        if self.environment.contents.pop((kind, shown(name)), None) is None:
            self.environment.contents[kind, shown(name)] = "removed"

    def _clone_at(self, folder: str) -> str | None:
        inside = [one for one in self.clones if is_within(folder, one)]
        return self.clones[max(inside, key=len)] if inside else None

    def _git(self, call: Call, options: Arguments) -> None:
        folder, contents = call.path(options.last("-C") or "."), self.environment.contents
        verb, *operands = options.operands or [Text()]
        address = self._clone_at(folder)
        if verb == "clone" and operands:
            address = _public(operands[0])
            folder = call.path(operands[1] if operands[1:] else _stem(operands[0]))
            self.clones[folder] = address
            self.fs.write(folder)
            contents["git", address] = shown(options.last("-b", "--branch") or "unpinned")
        elif verb == "init":
            self.fs.write(call.path(operands[0]) if operands else folder)
        elif verb == "remote" and operands[:1] == ["add"] and not address:
            self.clones[folder] = _public(operands[-1])
        elif verb == "apply":
            self._patch(call, folder, operands)
        elif address and verb in ("fetch", "checkout", "switch", "reset"):
            revisions = operands[verb == "fetch" :]  # a fetch names the remote first
            if revisions and revisions[-1] != "FETCH_HEAD":
                contents["git", address] = revisions[-1].shown

    def _patch(self, call: Call, folder: str, files: list[Text]) -> None:
        names = [self.fs.origin(call.path(file)) or file.shown for file in files]
        names += [call.stdin.at(0).path] if call.stdin and call.stdin.known else []
        if address := self._clone_at(folder):
            self.patches[address] = (*self.patches.get(address, ()), *names)

    def _copy(self, call: Call, options: Arguments) -> None:
        *olds, new = options.operands or [Text()]
        for old in olds:
            path = call.path(new)
            is_replaced = any("n" in name or "T" in name for name, _ in options.given)
            if new.endswith("/") or (self.fs.is_folder(path) and not is_replaced):
                path = call.path(posixpath.join(new, posixpath.basename(old.rstrip("/"))))
            if call.name == "ln":
                self.environment.contents["file", shown(path)] = f"link to {old.shown}"
            if "*" in old:
                self.fs.write(call.path(new))
            elif UNKNOWN not in path:
                self.fs.transfer(self.fs, call.path(old), path)

    def _other(self, call: Call) -> None:
        """It may write any file that it names, so the content of those is no longer known."""
        is_local = "/" in call.words[0] or not call.words[0].known
        self.environment.may_generate |= is_local or bool(_GENERATORS.fullmatch(call.name))
        edits = call.name in ("sed", "perl") and any(re.match(r"-\w*i", one) for one in call.args)
        for word in call.args:
            if call.name in ("curl", "wget") and "://" in word:
                self.environment.contents["file", _public(word)] = "downloaded"
            name = word.rpartition("=")[2]
            path = call.path(posixpath.basename(name) if "://" in name else name)
            is_new = re.search(r"\.(txt|in)$", name) and not self.fs.exists(path)
            if is_new or (edits and self.fs.origin(path) and not path.endswith("sh")):
                self.fs.write(path)


def _public(address: Text) -> str:
    """Without credentials."""
    return re.sub(r"//[^/]*@", "//", address.shown)


def _synced(project: Pyproject, options: Arguments) -> tuple[list[str], list[str]]:
    """The extras and the groups that `uv sync` installs."""
    extras = project.extras if options.has("--all-extras") else options.all("--extra")
    groups = {*map(str, options.all("--group", "--only-group"))}
    groups |= set(project.groups if options.has("--all-groups") else ())
    if not options.has("--no-default-groups", "--only-group"):
        groups |= set(project.default_groups)
    groups -= {*options.all("--no-group"), *(["dev"] if options.has("--no-dev") else [])}
    return sorted({*extras} - {*options.all("--no-extra")}), sorted(groups)


def _unless_base(name: str) -> str:
    """Conda's base environment is the one that a plain `pip` installs into."""
    return "" if name == "base" else name


def _stem(address: str) -> str:
    return posixpath.basename(address.rstrip("/")).removesuffix(".git")


def _python_in(word: Text) -> Text | None:
    found = re.search(r"(?:^|python=*|pip)(3\.\d+)[\d.*]*$", word)
    return found and word.group(found, 1)
