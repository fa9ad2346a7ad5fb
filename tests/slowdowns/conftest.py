import pytest


class History:
    """A branch of real commits, and earlier builds of some of them as JUnit files."""

    def __init__(self, project):
        self.project, self.commits, self._builds = project, [], 0

    def grow(self, count, changes=None):
        """`changes` holds the files that each commit writes, by its number."""
        for number in range(len(self.commits), len(self.commits) + count):
            files = {f"notes/{number}.txt": "innocent"} | (changes or {}).get(number, {})
            for name, text in files.items():
                self.project.write(name, text)
            self.commits.append(self.project.commit())

    def report(self, series, stage="tests", metric=None):
        """`series` holds each test's values by the number of the commit."""
        folder = self.project.trace / f"builds-{self._builds}"
        for number in sorted({number for values in series.values() for number in values}):
            self._builds += 1
            cases = "".join(
                f'<testcase classname="test_a" name="{name}" time="{1 if metric else value}">'
                + f'<properties><property name="{metric}" value="{value}"/></properties>'
                * bool(metric)
                + "</testcase>"
                for name, values in series.items()
                if (value := values.get(number)) is not None
            )
            file = folder / self.commits[number] / "report.xml"
            file.parent.mkdir(parents=True)
            head = f'name="pytest" hostname="build-{self._builds}"'
            file.write_text(f"<testsuites><testsuite {head}>{cases}</testsuite></testsuites>")
        answer = self.project("import", "junit", f"{folder}/{{commit}}", "--stage", stage)
        assert answer.status == 0, answer

    def findings(self, *flags):
        return self.project("slowdowns", "--json", *flags).json["slowdowns"]

    def range_of(self, finding):
        return self.commits.index(finding["good"]), self.commits.index(finding["bad"])


@pytest.fixture
def history(project):
    project.write(".gitignore", "__pycache__\ndist\n")
    return History(project)
