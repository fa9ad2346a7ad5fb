"""One container for a whole attempt, so that what `setup` installs is there for the tests."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from .. import gpus
from ..events import Image, Writer
from ..job import Container, Job
from ..masking import NAMES_VARIABLE
from . import Unavailable

# The container lasts as long as its input is open, and so ends even if the supervisor is killed.
_MAIN = "import sys; print('ready', flush=True); sys.stdin.read()"
_AT_SHM = re.compile(r"(^|[:=])/dev/shm/?($|[:,])")


def find_runtime(name: str | None) -> str:
    names = [name] if name in ("docker", "podman") else ["podman", "docker"]
    if found := next(filter(shutil.which, names), None):
        return found
    raise Unavailable(f"{' or '.join(names)} is not installed")


def image_id(runtime: str, image: str) -> str | None:
    """None if this machine does not have the image."""
    command = [runtime, "image", "inspect", "--format", "{{.Id}}", "--", image]
    done = subprocess.run(command, capture_output=True, text=True)
    return None if done.returncode else "sha256:" + done.stdout.strip().removeprefix("sha256:")


def _is_docker_rootless() -> bool:
    command = ["docker", "info", "--format", "{{.SecurityOptions}}"]
    return "name=rootless" in subprocess.run(command, capture_output=True, text=True).stdout


def _shared_memory(container: Container) -> list[str]:
    """NCCL crashes with the usual 64 MB. Half of the memory is what Linux allows on a host."""
    own = ("--shm-size", "--ipc", "--pod")
    given = (*container.args, *container.mounts)
    if any(arg.partition("=")[0] in own or _AT_SHM.search(arg) for arg in given):
        return []
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    # Podman refuses a size if its configuration says to share the host's.
    return ["--ipc=private", f"--shm-size={size}"]


class LocalContainer:
    """Through Docker or Podman."""

    def __init__(self, job: Job, container: Container, events: Writer) -> None:
        self._job = job
        self._container = container
        self._events = events
        self._runtime = find_runtime(container.runtime)
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, shared: Sequence[str], scratch: str, python: Sequence[str]) -> dict[str, str]:
        """Returns the variables that the tests need inside."""
        self._name = os.path.basename(scratch)
        image = self._fetch()
        self._events.write(Image(image))
        devices, env = self._devices()
        user = "0:0"  # which Podman and rootless Docker map to their caller
        if self._runtime == "docker" and not _is_docker_rootless():
            user = f"{os.getuid()}:{os.getgid()}"  # or the files that it writes would be root's
            env.update(HOME=scratch, USER=getpass.getuser())
        mounts = [*(f"{path}:{path}" for path in shared), *self._container.mounts]
        command = [self._runtime, "run", "--rm", "--interactive", f"--name={self._name}"]
        command += _shared_memory(self._container)
        command += [f"--user={user}", *devices, *(f"--volume={mount}" for mount in mounts)]
        # By name alone, so that no value shows in the list of processes.
        secrets = (NAMES_VARIABLE, *self._job.secrets) if self._job.secrets else ()
        command += [f"--env={name}" for name in secrets]
        command += [
            *self._container.args,
            f"--entrypoint={python[0]}",
            image.removeprefix("sha256:"),
        ]
        self._process = subprocess.Popen(
            [*command, *python[1:], "-c", _MAIN], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._process.stdout
        if b"ready\n" not in iter(self._process.stdout.readline, b""):
            raise Unavailable(f"{self._runtime} could not start {self._container.image}")
        return env

    def exec_command(self, interactive: bool = False) -> list[str]:
        return [self._runtime, "exec", *(["-it"] if interactive else []), self._name]

    def stop(self) -> None:
        if self._process is None:
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=10)
        if self._process.returncode != 0:
            subprocess.run([self._runtime, "rm", "--force", self._name], capture_output=True)

    def _fetch(self) -> str:
        image, archive = docker_name(self._container.image), self._container.archive
        if not (found := image_id(self._runtime, image)):
            how = ["load", "--input", archive] if archive else ["pull", "--", image]
            subprocess.call([self._runtime, *how])
            found = image_id(self._runtime, image)
        if not found:
            raise Unavailable(f"{self._runtime} could not get the image {image}")
        return found

    def _devices(self) -> tuple[list[str], dict[str, str]]:
        if not self._job.hardware.has_real_gpus:
            return [], {gpus.VISIBLE: os.environ.get(gpus.VISIBLE, "")}
        try:
            # By UUID: a job's numbers are its cgroup's, which the runtime knows nothing of.
            uuids = [gpu.uuid for gpu in gpus.visible(gpus.probe(), os.environ).values()]
        except gpus.ProbeError as error:
            raise Unavailable(str(error)) from None
        if self._runtime == "docker":
            flags = ["--gpus", f'"device={",".join(uuids)}"'] if uuids else []
        else:
            flags = [f"--device=nvidia.com/gpu={uuid}" for uuid in uuids]
        return flags, {gpus.VISIBLE: ",".join(uuids)}


def pyxis_flags(
    container: Container, shared: Sequence[str], scratch: str, events: Writer
) -> list[str]:
    """For each `srun`. A named container is made by the first step and found by the others."""
    if digest := re.search(r"sha256:[0-9a-f]{64}$", container.image):
        events.write(Image(digest[0]))
    mounts = [*(f"{path}:{path}" for path in shared), *container.mounts]
    return [
        f"--container-image={container.archive or enroot_name(container.image)}",
        f"--container-name={os.path.basename(scratch)}",
        "--container-writable",
        f"--container-mounts={','.join(mounts)}",
        *container.args,
    ]


def pyxis_secrets(job: Job) -> list[str]:
    """Otherwise an image's `ENV HF_TOKEN=` would win over the job's."""
    return [f"--container-env={','.join(job.secrets)}"] if job.secrets else []


def enroot_variables(job: Job, env: Mapping[str, str]) -> dict[str, str]:
    """Without these, enroot gives GPUs and CUDA only to images that ask, as NVIDIA's own do."""
    wanted = {
        "NVIDIA_VISIBLE_DEVICES": "all",  # of the job's; Slurm's own means hold it to those
        "NVIDIA_DRIVER_CAPABILITIES": "compute,utility,video",
    }
    return {k: env.get(k, v) for k, v in wanted.items()} if job.hardware.has_real_gpus else {}


def docker_name(image: str) -> str:
    """The same stage may run under pyxis on one site and under Docker on another."""
    return re.sub(r"^(dockerd?|podman)://", "", image).replace("#", "/")


def enroot_name(image: str) -> str:
    """enroot parts the registry from the rest with `#`. Before 4.0, a digest stands as the tag."""
    scheme, separator, rest = image.partition("://")
    if separator:  # any other scheme names an image of the node's own Docker or Podman
        return f"docker://{enroot_name(rest)}" if scheme == "docker" else image
    image = re.sub(r"(:[\w.-]+)?@(?=sha256:[0-9a-f]{64}$)", ":", image)
    image = re.sub(r"^(index\.)?docker\.io/", "", image)  # a name that serves no images itself
    registry, slash, rest = image.partition("/")
    is_host = slash and ("." in registry or ":" in registry) and not registry.startswith(".")
    return f"{registry}#{rest}" if is_host and "#" not in image else image
