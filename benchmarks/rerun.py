"""Running again with reuse, after one failure in 1,000 tests of 0.1 s."""

import json

from measuring import TESTYARD, fresh_folder, output, parser, seconds, show_median, show_ratio

FILE = """\
import os, time, pytest

@pytest.mark.parametrize("n", range(20))
def test_kernel(n):
    time.sleep(0.1)
    assert ({file}, n) != (31, 7) or os.environ["WEATHER"] == "fine"
"""


def main() -> None:
    rounds = parser(__doc__, rounds=1).parse_args().rounds
    files = {f"test_{file:02}.py": FILE.format(file=file) for file in range(50)}
    folder = fresh_folder("rerun", files | {".gitignore": "__pycache__\n"})
    output(folder, ["git", "init"])

    def whole_and_again() -> tuple[float, float]:
        whole = seconds(folder, [TESTYARD, "run"], status=1, WEATHER="foul")
        again = seconds(folder, [TESTYARD, "run", "--reuse-test"], WEATHER="fine")
        counts = json.loads(output(folder, [TESTYARD, "show", "--json"]))["counts"]
        assert counts == {"passed": 1, "reused": 999}, counts
        return whole, again

    wholes, agains = zip(*(whole_and_again() for _ in range(rounds)), strict=True)
    whole, again = show_median("the whole run", wholes), show_median("again, with reuse", agains)
    show_ratio("again to the whole run", again / whole, 0.05)


if __name__ == "__main__":
    main()
