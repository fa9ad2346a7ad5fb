"""Running again with reuse, after one failure in 1,000 tests of 0.1 s.

The failure first repeats. Then it is gone, and the test must pass after the 627 before it.
"""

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

    def again(status: int, weather: str, counts: dict[str, int]) -> float:
        took = seconds(folder, [TESTYARD, "run", "--reuse-test"], status, WEATHER=weather)
        found = json.loads(output(folder, [TESTYARD, "show", "--json"], status))["counts"]
        assert found == counts, found
        return took

    def one_round() -> tuple[float, float, float]:
        return (
            seconds(folder, [TESTYARD, "run"], status=1, WEATHER="foul"),
            again(1, "foul", {"failed": 1, "reused": 999}),
            again(0, "fine", {"passed": 628, "reused": 372}),
        )

    wholes, failing, passing = zip(*(one_round() for _ in range(rounds)), strict=True)
    whole = show_median("the whole run", wholes)
    for name, times in {"it fails again": failing, "it passes": passing}.items():
        show_ratio(f"{name}, to the whole run", show_median(name, times) / whole, 0.05)


if __name__ == "__main__":
    main()
