"""What pip, uv, conda, apt, git and the file commands do to an environment."""

import posixpath
import re

from msgspec import Struct
from packaging.utils import canonicalize_name

from testyard.stack.environment import Install, Kind, StackEnvironment
from testyard.stack.files import FileSystem, is_within
from testyard.stack.requirements import FILE_OPTIONS, Pyproject, RequirementFiles, parse_package
from testyard.stack.shell.commands import Arguments, Call
from testyard.stack.text import UNKNOWN, Text, shown

_PIP_OPTIONS = (
    f"{FILE_OPTIONS} -t --target --prefix --root -p --python --trusted-host --cache-dir --timeout"
    " --retries --no-binary --only-binary --platform --python-version --progress-bar -C --proxy"
    " --config-settings --upgrade-strategy --root-user-action --index-strategy --torch-backend"
    " --link-mode --prerelease --extra --group --only-group --no-group --no-extra --override"
    " --no-install-package --no-build-isolation-package --reinstall-package --exclude-newer"
    " --default-timeout --project --directory --global-option --log --src"
)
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
        elif name in ("uv", "venv", "virtualenv", "conda", "mamba", "micromamba", "pyenv"):
            self._python(call, Arguments(args, "-p --python -n --name -c --channel"))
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
            self._finish(install)
        else:
            self._other(call)

    def _sync(self, call: Call, options: Arguments) -> None:
        folder = call.path(options.last("--project", "--directory") or ".")
        if lock := self.fs.origin(f"{folder}/uv.lock"):
            self.environment.locks.append(lock)
        if text := self.fs.read(f"{folder}/pyproject.toml"):
            with self.fs.repository.reading(text.at(0)):
                project, install = Pyproject(text), self._begin(call, options)
                sets = {*map(str, options.all("--extra", "--group", "--only-group"))}
                sets |= set(project.extras if options.has("--all-extras") else ())
                sets |= set(project.groups if options.has("--all-groups") else ())
                project.add_to(install, sorted(sets - {*options.all("--no-extra")}), with_uv=True)
                left_out = options.all("--no-install-package")
                install.packages = [one for one in install.packages if one.name not in left_out]
                self._finish(install)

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
        )

    def _finish(self, install: Install) -> None:
        self.environment.installs.append(install)
        builds = re.findall(r"\b(?:cu\d{3}|cpu|rocm[\d.]+)\b", " ".join(install.indexes))
        contents = self.environment.contents
        for package in (one for one in install.packages if not one.is_constraint):
            if package.version != "unpinned" or ("pip", package.name) not in contents:
                index = f" from {builds[0]}" if builds and package.name.startswith("torch") else ""
                marker = f"; {package.marker}" if package.marker else ""
                contents["pip", package.name] = package.version + index + marker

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
                Pyproject(text).add_to(install, re.findall(r"[\w.-]+", extras), call.name == "uv")

    def _python(self, call: Call, options: Arguments) -> None:
        words = options.operands
        if words[:1] in (["activate"], ["create"]):
            self.activated = options.last("-n", "--name") or words[-1]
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


def _stem(address: str) -> str:
    return posixpath.basename(address.rstrip("/")).removesuffix(".git")


def _python_in(word: Text) -> Text | None:
    found = re.search(r"(?:^|python=*|pip)(3\.\d+)[\d.*]*$", word)
    return found and word.group(found, 1)
