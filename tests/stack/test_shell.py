"""Scripts are followed without being run. Real bash says what the answer is."""

import subprocess

import pytest

from testyard.core.workspace.tree import WorkingTree
from testyard.stack.files import FileSystem, RepositoryFiles
from testyard.stack.shell.interpreter import Shell
from testyard.stack.text import Text


def follow(script, folder):
    calls = []
    shell = Shell(
        FileSystem.checkout(RepositoryFiles(WorkingTree(folder))), {}, "/checkout", calls.append
    )
    shell.run(Text.of_file(script, "script"))
    return [call for call in calls if call.name == "show"]


@pytest.mark.parametrize(
    "script",
    [
        "V=nightly/cu130; T=${V##*/}; show ${T:2:2} ${T:4} ${V%/*} ${T^^} ${#T} ${V:+set}",
        'V=12.8.1; show "cu${V//./}" ${V%.*} ${V%%.*} ${V/./-} "${U:-a b}" ${U:-a b} \'$V\' ""',
        'A=(one "two three"); A+=(four); show "${A[@]}" ${A[1]} ${#A[@]}',
        'V=cu130; if [[ "$V" == *"cu13"* ]]; then show new; else show old; fi',
        "V=12; if [ $V -ge 13 ]; then show a; elif [ $V = 12 -a -n x ]; then show b; fi",
        "V=12.8; [[ $V =~ ^12\\. && ! -z $V ]] && show yes; true || show no; false && show never",
        'case cu126 in cu13*) show a;; cu128|"cu126") show b;; *) show c;; esac',
        'V=out; f() { local V=in; show $V "$@"; return; show never; }; f 1 "2 3"; show $V',
        "set -- --a 1 --b; while [ $# -gt 0 ]; do case $1 in --a) show $2; shift 2;; *) shift;;"
        " esac; done",
        "for v in a b c; do [ $v = b ] && continue; show $v; done",
        'show "$(echo "12.8.1" | cut -d. -f1,2 | tr -d .)" "$(dirname "a/b/c")"',
        "V=1; (V=2); show $V; exit 0; show never",
        "cat > v <<EOF\nA=1\n#B=2\nEOF\n. ./v; show $A; show $(grep -v '^#' v) 2>&1 after",
    ],
)
def test_a_decidable_script_starts_what_bash_starts(script, tmp_path):
    calls = follow(script, tmp_path)
    show = 'show() { printf "<%s>" "$@"; echo; }\n'
    real = subprocess.run(["bash", "-c", show + script], cwd=tmp_path, capture_output=True)
    lines = ["".join(f"<{word}>" for word in call.args) for call in calls]
    assert lines == real.stdout.decode().splitlines() != []
    assert not any(call.guards for call in calls)


def test_both_branches_of_an_open_question_are_walked_and_their_difference_is_unknown(tmp_path):
    script = 'S=x; if [ "$(uname -m)" = arm ]; then V=1; show a; else V=2; show b; fi; show $V $S'
    first, second, last = follow(script, tmp_path)
    assert first.guards and second.guards and first.guards != second.guards
    assert ([word.shown for word in last.args], last.guards) == (["${V}", "x"], ())


def test_a_child_script_sees_only_exported_variables(tmp_path):
    (tmp_path / "child.sh").write_text("show ${A:-none} $B $C $1")
    (call,) = follow("A=1; export B=2; C=3 bash -ex child.sh 4", tmp_path)
    assert call.args == ["none", "2", "3", "4"]
    assert call.source.path == "child.sh" and call.args[3].source.path == "script"
