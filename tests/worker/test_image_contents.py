"""What an image's files are taken for. `test_containers` has a real image."""

import io
import json
import tarfile
import zipfile

import pytest

from testyard.worker.contents.manifest import Describer, load

SITE = "usr/lib/python3/site-packages"
SOURCES = {"src/pkg/__init__.py": "", "src/pkg/mod.py": "A = 1", "LICENSE": "text", "top.py": "1"}
OTHERS = {f"{SITE}/torch/{name}": SOURCES.get(name, "") for name in ("LICENSE", "__init__.py")}


def tar_of(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        folders = {name.rsplit("/", up)[0] for name in files for up in range(1, 9)} - {*files}
        for name, content in sorted({**files, **dict.fromkeys(folders)}.items()):
            member = tarfile.TarInfo(name)
            content = content.encode() if isinstance(content, str) else content
            member.type = tarfile.DIRTYPE if content is None else tarfile.REGTYPE
            member.size, member.mtime = len(content or b""), len(str(files))
            tar.addfile(member, io.BytesIO(content or b""))
    return data.getvalue()


def installed(sources, version):
    """As `pip wheel` and `pip install` leave it."""
    members = {name[4:]: text for name, text in sources.items() if name.startswith("src/")}
    members[f"pkg-{version}.dist-info/RECORD"] = "".join(f"{n},{t}\n" for n, t in members.items())
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return {
        **{f"{SITE}/{name}": text for name, text in members.items()},
        f"{SITE}/pkg/__pycache__/mod.cpython-312.pyc": "0000\0\0\0\0" + str(sources),
        f"root/.cache/pip/{len(str(sources))}": "",
        "app/src/pkg.egg-info/SOURCES.txt": str([*sources]),
        f"tmp/pkg-{version}-py3-none-any.whl": wheel.getvalue(),
    }


@pytest.fixture
def describe(tmp_path):
    def run(edits={}, added={}, version="1.0", env="A=1", below=OTHERS):  # noqa: B006
        folder, sources = tmp_path / str(len([*tmp_path.iterdir()])), SOURCES | edits
        for name, text in sources.items():
            (folder / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "tree" / name).write_text(text)
        copied = {f"app/{name}": text for name, text in sources.items()}
        layers = [below, copied, installed(sources, version) | added]
        names = ["below", f"copied{folder.name}", f"installed{folder.name}"]
        config = {"rootfs": {"diff_ids": names}, "config": {"Env": [env], "Labels": str(folder)}}
        files = dict(zip(names, map(tar_of, layers), strict=True))
        files["manifest.json"] = json.dumps([{"Config": "config", "Layers": names}])
        (folder / "image").write_bytes(tar_of(files | {"config": json.dumps(config)}))
        describer = Describer(tmp_path / "memo", str(folder / "tree"), folder)
        return describer.describe("docker", "id", folder / "image")

    return run


def test_an_edit_of_the_project_changes_only_its_copies(describe):
    before = describe()
    own = [f"/{SITE}/pkg", f"/{SITE}/pkg-1.0.dist-info"]
    assert before.places == ["/app", "/tmp/pkg-1.0-py3-none-any.whl", *own]
    assert f"/{SITE}/pkg/__init__.py" in before.files
    edits = {"src/pkg/__init__.py": "B = 2", "src/pkg/new/deep.py": "C = 3", "new.py": "D = 4"}
    after = describe(edits, version="2.0", below={"is": "not read again"})
    assert (after.rest, after.binaries) == (before.rest, before.binaries)
    assert after.files["/app/new.py"] != after.files[f"/{SITE}/pkg/new/deep.py"]


def test_all_else_changes_a_digest(describe):
    before = describe()
    for name, text in {
        f"{SITE}/pkg/mod.py": "patched",
        f"{SITE}/pkg/__pycache__/mod.cpython-312.pyc": "0000\1\0\0\0 is never checked",
        f"{SITE}/pkg-1.0.dist-info/entry_points.txt": "[pytest11]",
        f"{SITE}/other-1.0.dist-info/METADATA": "",
        f"{SITE}/top.py": SOURCES["top.py"],  # a copy, but where no test was watched
        "app/.wh.top.py": "",
    }.items():
        assert describe(added={name: text}).rest != before.rest, name
    assert describe(env="A=2").rest != before.rest
    one, two = (describe(added={"app/kernel": f"\x7fELF{n}"}) for n in (1, 2))
    assert one.rest == two.rest
    assert one.binaries != two.binaries


def test_an_environment_among_the_copies_is_no_place(describe):
    found = describe(added={"app/.venv/lib/site-packages/torch/a.py": ""})
    assert found.places[:3] == ["/app/LICENSE", "/app/src", "/app/top.py"]


@pytest.mark.parametrize("files", [[], {"relative": "a"}, {"/a": 1}])
def test_a_damaged_list_is_refused(tmp_path, files):
    fields = {"image": "", "files": files, "places": [], "binaries": "", "rest": ""}
    (tmp_path / "list").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path / "list")
