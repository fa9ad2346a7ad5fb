from hypothesis import given, settings
from hypothesis import strategies as st

from testyard.stack.dockerfile import parse_dockerfile
from testyard.stack.inventory import Inventory
from testyard.stack.rules import check_stack
from testyard.stack.settings import StackSettings
from testyard.stack.text import Text


class Memory:
    closed = frozenset()

    def __init__(self, files):
        self.files, self.paths = files, frozenset(files)

    def read(self, path):
        return self.files[path].encode()

    def digest(self, path):
        return str(len(self.files[path]))


def parse(text):
    return parse_dockerfile(Text.of_file(text, "Dockerfile"))


def contents(text):
    return Inventory(Memory({"Dockerfile": text}), StackSettings()).builds[0].image.contents


def test_comments_and_blank_lines_within_an_instruction_are_dropped():
    (run,) = parse("from a\nrun --network=none one \\\n  # aside\n\n  two\n").stages[0].instructions
    assert (run.keyword, run.rest.split(), run.flag("network")) == ("RUN", ["one", "two"], ["none"])
    assert run.rest.at(run.rest.index("two")).line == 5


def test_a_heredoc_holds_no_instructions():
    file = parse("FROM a\nRUN python <<'PY' && cat <<-B\nfrom os import x\nPY\n\tb\n\tB\nENV A=1\n")
    run, env = file.stages[0].instructions
    assert [(one.body, one.expands) for one in run.heredocs] == [
        ("from os import x\n", False),
        ("b\n", True),
    ]
    assert (len(file.stages), env.source.line, file.problems) == (1, 7, [])


def test_quotes_and_arithmetic_open_no_heredoc():
    file = parse('FROM a\nRUN echo "<<A" $((1<<B)) <<<C\nENV A=1\n')
    assert [one.keyword for one in file.instructions] == ["RUN", "ENV"]


def test_the_escape_character_can_be_changed():
    (run,) = parse("# escape=`\nFROM a\nRUN dir c:\\ `\n more\n").instructions
    assert run.rest.split() == ["dir", "c:\\", "more"]


def test_an_argument_before_from_reaches_a_stage_only_if_declared_again():
    found = contents(
        "ARG A=1\nARG B=${A}2\nFROM x:${B:-0} AS first\nARG B\nENV ONE=$A TWO=$B\n"
        'FROM first\nENV THREE="${TWO} ${UNSET:-d}"\nENV OLD two words\n'
    )
    values = {name: value for (kind, name), value in found.items() if kind in ("env", "base")}
    assert values == {
        "image": "x:12",
        "ONE": "${A}",
        "TWO": "12",
        "THREE": "12 d",
        "OLD": "two words",
    }


PIECES = (
    *("\nFROM ", "\nRUN ", "\nARG ", "\nENV ", "\nCOPY ", "\nWORKDIR ", "\nADD ", " AS ", "\n"),
    *("\\\n", "\\", "#", "<<", "<<-", "EOF", "\nEOF\n", '"', "'", "`", "$", "${", "}", "$(", ")"),
    *("[", "]", "(", " ", "=", ":-", "##", "//", ":", "A", "$A", "0", "é", "--from=", "--mount="),
    *(" && ", " || ", " | ", " > ", ";", "if ", "then ", "fi", "case ", " in ", "esac", "for "),
    *("pip install ", "torch==2.9.0 ", "-r ", "/whl/cu128 ", "nvidia/cuda:13.0.0", "bash ", "-c "),
    *("git clone ", "ln -s ", "cd ", "uv ", "apt-get install ", "python -m ", "target=", ","),
)


@settings(max_examples=max(200, settings.default.max_examples))
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=40).map("".join))
def test_any_text_is_read_and_reported_within_its_lines(rest):
    text = f"FROM a\nRUN {rest}"
    lines = [one.source.line for one in parse(text).instructions]
    assert lines == sorted(set(lines))
    for finding in check_stack(Inventory(Memory({"Dockerfile": text}), StackSettings())):
        assert finding.source.path == "Dockerfile"
        assert finding.source.line <= text.count("\n") + 1
        assert "unexpected shape" not in finding.message
