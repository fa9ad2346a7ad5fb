from collections import Counter
from datetime import date

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from testyard.core.model.history import History, Timing, job_key, members_by_key
from testyard.core.model.request import Request
from testyard.core.planning.planner import Planner
from testyard.features import read_config
from testyard.worker.ids import assign, is_within


def plan(project, config, tests, slots=None, fixtures=None, start=None):
    """`tests` maps each id that history knows to its seconds and shared fixtures."""
    project.config(config)

    def planned(history):
        planner = Planner(
            read_config(project.root), Request(slots=slots), lambda _: history, date.min
        )
        return planner.plan()

    suite = planned(History()).stages[0].steps[0].suite
    history = History(
        tests={test: Timing((seconds,), fixtures=keys) for test, (seconds, keys) in tests.items()},
        fixtures={key: Timing((seconds,)) for key, seconds in (fixtures or {}).items()},
        members=members_by_key(suite, tests),
        startups={job_key(name): Timing((start,)) for name in ("s", "tests") if start},
    )
    return planned(history)


def seconds_of(plan):
    return sorted(round(shard.seconds, 1) for shard in plan.stages[0].shards)


ids = st.builds(
    "{}/test_{}.py::{}test_{}{}".format,
    st.sampled_from(["unit", "unit/deep", "e2e"]),
    st.sampled_from("abc"),
    st.sampled_from(["", "TestX::"]),
    st.sampled_from(["fp8", "fp8_kv"]),
    st.sampled_from(["", "[a b]", "[x::y]", "[m[0]]", "[a/b.py]"]),
)
costs = st.tuples(st.floats(0, 100), st.sampled_from([(), ("small",), ("small", "large")]))
scopes = st.sampled_from(["unit", "unit/deep", "e2e/test_a.py", "unit/test_b.py::TestX"]) | ids


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    known=st.dictionaries(ids, costs, max_size=30),
    collected=st.lists(ids, unique=True, max_size=30),
    entries=st.lists(scopes, unique=True, max_size=5),
    count=st.integers(1, 9),
    rule=st.sampled_from(["", "shards = {}", 'budget = "{}m"']),
    start=st.sampled_from([None, 0.01]),
)
def test_any_plan_gives_each_test_to_exactly_one_shard(
    project, known, collected, entries, count, rule, start
):
    config = f'[[stage]]\nname = "s"\n{rule.format(count)}\n' + f"tests = {entries}" * bool(entries)
    made = plan(project, config, known, None if rule else count, {"small": 1, "large": 50}, start)
    (stage,) = made.stages
    assert all(shard.entries for shard in stage.shards)
    assert "budget" in rule or 1 <= len(stage.shards) <= count * (3 if start and not rule else 1)

    tests = [test for test in collected if any(is_within(test, one) for one in entries or ["."])]
    owners = stage.steps[0].suite.owners
    taken = Counter()
    for shard in stage.shards:  # each computes its share alone, from its own order
        own_order = tests[shard.index :] + tests[: shard.index]
        taken.update(test for test, to in assign(own_order, owners).items() if to == shard.index)
    assert taken == Counter(tests)

    for shard in stage.shards:
        for share in shard.entries:
            if share.id in known:
                assert assign([share.id], owners) == {share.id: shard.index}


def files(count, tests, seconds, fixture):
    return {
        f"test_{file}.py::test_{n}": (seconds, (fixture.format(file),))
        for file in range(count)
        for n in range(tests)
    }


def test_costly_setup_is_not_repeated_for_a_small_gain(project):
    tests, fixtures = files(4, 8, 0.1, "model{}"), {f"model{n}": 3 for n in range(4)}
    assert seconds_of(plan(project, "", tests, 4, fixtures)) == [3.8] * 4
    assert seconds_of(plan(project, "", tests, 8, fixtures)) == [3.8] * 4


def test_a_file_is_split_when_that_pays(project):
    made = plan(project, "", files(1, 12, 10, "model"), 3, {"model": 3})
    assert seconds_of(made) == [43, 43, 43]


def test_tests_of_one_parameter_stay_together_across_files(project):
    tests = {f"test_{file}.py::test[{model}]": (1, (model,)) for file in range(4) for model in "ab"}
    assert seconds_of(plan(project, "", tests, 2, {"a": 60, "b": 60})) == [64, 64]


def test_one_long_test_leaves_no_shard_empty(project):
    tests = {f"test_a.py::test_{n}": (seconds, ()) for n, seconds in enumerate([1, 1, 1, 100])}
    assert seconds_of(plan(project, "[tests]\nshards = 4", tests)) == [1, 1, 1, 100]
    assert seconds_of(plan(project, "[tests]\nshards = 9", tests)) == [1, 1, 1, 100]


def test_files_are_swapped_where_longest_first_is_uneven(project):
    tests = {f"test_{n}.py::test": (seconds, ()) for n, seconds in enumerate([3, 3, 2, 2, 2])}
    assert seconds_of(plan(project, "", tests, 2)) == [6, 6]


def test_shards_share_a_queue_unless_each_must_hold_what_the_plan_says(project):
    def is_queued(config, *flags):
        project.config(config)
        (stage,) = project.plan("-j", "2", *flags).json["stages"]
        return stage["queued"]

    project.tests("")
    assert is_queued("") and is_queued("", "test_a.py::TestClass")
    assert not is_queued("", "--output", "plan.json")
    assert not is_queued("", "--stage-list", "tests-2")
    for key in ("shards = 2", "verify = 'true'", "launcher = 'torchrun'\nranks = 2"):
        assert not is_queued(f"[tests]\n{key}")


def test_only_shards_that_take_turns_here_are_said_to(project):
    project.config("[tests]\nshards = 3")
    assert project("plan", "-j", "2").stdout.endswith("3 shards, at most 2 at a time\n")
    assert project("plan", "-j", "2", "--output", "plan.json").stdout.endswith("3 shards\n")


def test_a_budget_counts_the_start_of_each_shard_and_yields_to_one_that_fills_it(project):
    tests = {f"test_{n}.py::test": (60, ()) for n in range(60)}
    assert seconds_of(plan(project, '[tests]\nbudget = "30m"', tests, start=600)) == [1800] * 3
    made = plan(project, '[tests]\nbudget = "30m"', tests, start=3600)
    assert seconds_of(made) == [4500] * 4 and "over its budget" in made.remarks[0].message


def test_a_budget_sets_the_count_and_an_overrun_is_told_beforehand(project):
    tests = {f"test_{n}.py::test": (600, ()) for n in range(9)}
    made = plan(project, '[tests]\nbudget = "30m"', tests)
    assert (seconds_of(made), made.remarks) == ([1800] * 3, ())
    made = plan(project, '[tests]\nbudget = "30m"', tests | {"test_z.py::test": (3600, ())})
    assert seconds_of(made) == [1800, 1800, 1800, 3600]
    (remark,) = made.remarks
    assert "over its budget of 30m; test_z.py::test takes 1h" in remark.message
    (remark,) = plan(project, '[tests]\nbudget = "1h"\nshards = 1', tests).remarks
    assert "should take 1h30m" in remark.message


def test_a_file_of_durations_gives_first_estimates_and_waived_tests_weigh_nothing(project):
    project.write(
        ".test_durations",
        """{
        "a.py::test_1": 50, "a.py::test_2": 30, "b.py::test_3": 900, "junk": 0,
        "test_unittests.py::test_unittests_v2[unittest/x -k \\"y\\"]": 80
    }""",
    )
    project.write("waives.txt", "b.py::test_3 SKIP")
    project.config("""
        [[stage]]
        name = "s"
        waivers = "waives.txt"
        shards = 2
        tests = ["a.py", "b.py::test_3", 'unittest/x -k "y"']
    """)
    answer = project.plan()
    assert sorted(answer.shards.values()) == [["a.py"], ['unittest/x -k "y"']]
    (stage,) = answer.json["stages"]
    assert [shard["seconds"] for shard in stage["shards"]] == [80, 80]
    assert [(one["id"], one["outcome"]) for one in stage["left_out"]] == [
        ("b.py::test_3", "waived")
    ]
