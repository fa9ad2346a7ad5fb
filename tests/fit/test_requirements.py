import json
import re

import pytest
from fit.checkpoints import LARGE, write_config
from harness import CORPUS, REPOSITORY, needs_corpus

BASE = """\
[pool.l40s]
gpu = "L40S"
simulated = true
gpus_per_node = 2
[pool.h100]
gpu = "H100"
simulated = true
gpus_per_node = 2
"""
BIG = '[[requirement]]\ntests = "test_a.py::test_big*"\n'
TWO_WORKERS = BIG + 'workers = [{ memory = "38GiB", count = 2 }]\n'
TESTS = """
    def test_small(): pass
    @pytest.mark.parametrize("n", [1, 2])
    def test_big(n): note("big")
"""


def stage(name, pool, *tests, more=""):
    listed = f"tests = {json.dumps(tests)}\n" * bool(tests)
    return f'[[stage]]\nname = "{name}"\npool = "{pool}"\n{listed}{more}\n'


def weekly(*tests, more=""):
    return stage("weekly", "h100", *tests, more=f'tier = "weekly"\n{more}')


@pytest.fixture
def configure(project):
    project.tests(TESTS)
    return lambda *parts: project.config(BASE + "".join(parts))


def left_out(project):
    return [one["reason"] for one in project.plan().json["stages"][0]["left_out"]]


def test_an_unfit_entry_is_left_out_with_the_arithmetic(project, configure, findings):
    entries = ("test_a.py::test_small", "test_a.py::test_big")
    two = stage("two", "l40s", entries[1], more="gpus = 2")
    configure(TWO_WORKERS, stage("one", "l40s", *entries), two)
    sums = "2 workers x 38 GiB: 76 GiB on one L40S, which has 44.99 GiB"
    assert left_out(project) == [f"{sums} (testyard.toml:9)"]
    plan = project.plan()
    assert (plan.shards, plan.remarks) == ({"one-1": [entries[0]], "two-1": [entries[1]]}, "")
    assert sums in project("plan").stdout
    assert f"unfit on one: {sums}" in project("which", "test_big").stdout
    ((severity, place, message),) = findings("unfit")
    assert (severity, place) == ("warning", "testyard.toml:15")
    assert message.endswith("It would fit with 2 GPUs, or on 1 GPU of the pool h100")


@pytest.mark.parametrize("entries", [(), ("test_a.py",), ("test_a.py -k test_",)])
def test_an_unfit_test_inside_a_broad_entry_does_not_run(project, configure, entries):
    configure(TWO_WORKERS, stage("one", "l40s", *entries), weekly("test_a.py"))
    assert "without any test_a.py::test_big*" in project("which", "test_a.py").stdout
    run = project.run()
    assert run.status == 0, run
    assert run.outcomes == {"test_small": "passed", "test_big[1]": "unfit", "test_big[2]": "unfit"}
    assert "76 GiB" in run.tests["test_a.py::test_big[1]"]["reason"]
    assert not project.notes("big")
    assert "unfit, if collected: test_a.py::test_big*: 2 workers" in project("plan").stdout
    assert "unfit on one" in project("which", "test_a.py::test_big[1]").stdout


def test_an_inner_test_that_fits_nowhere_is_no_pass_even_when_reused(project, configure, findings):
    configure(TWO_WORKERS, stage("one", "l40s", "test_a.py"), weekly("test_a.py::test_big[1]"))
    project.commit()
    for outcome in ("passed", "reused"):
        run = project.run("--reuse-test")
        assert (run.status, run.outcomes["test_small"]) == (3, outcome), run
        assert run.outcomes["test_big[2]"] == "unfit"
        assert "test_big[2] is unfit on every stage" in run.remarks
        assert "test_big[1]" not in run.remarks
    errors = [message for severity, _, message in findings("unfit") if severity == "error"]
    assert [one.split()[0] for one in errors] == ["test_a.py::test_big[2]"]


@pytest.mark.parametrize(
    ("other", "is_lost"),
    [
        ("", True),
        (weekly("test_a.py::test_small"), True),
        (stage("also", "l40s", "test_a.py", more='tier = "weekly"'), True),
        (weekly("test_a.py"), False),
        (weekly(), False),
        (weekly("test_a.py", more='root = "elsewhere"'), True),
    ],
)
def test_an_unfit_entry_needs_a_stage_that_holds_it(project, configure, other, is_lost):
    configure(TWO_WORKERS, stage("one", "l40s", "test_a.py::test_big"), other)
    assert ("unfit on every stage" in project.plan().remarks) == is_lost


def test_an_entry_that_others_take_only_in_part_is_collected_to_tell(project, configure):
    entries = ("test_a.py::test_small", "test_a.py::test_big")
    configure(TWO_WORKERS, stage("one", "l40s", *entries), weekly("test_a.py::test_big[1]"))
    run = project.run()
    assert (run.status, run.outcomes["test_big[1]"], project.notes("big")) == (3, "unfit", [])
    assert [line.split()[0] for line in run.remarks.splitlines()] == ["test_a.py::test_big[2]"]


def test_unfit_tests_weigh_nothing(project, configure):
    times = {"test_a.py::test_small": 5, "test_a.py::test_big[1]": 900}
    project.write(".test_durations", json.dumps(times))
    for shards in (1, 3):
        configure(TWO_WORKERS, stage("one", "l40s", "test_a.py", more=f"shards = {shards}"))
        planned = project.plan().json["stages"][0]["shards"]
        assert sum(shard["seconds"] for shard in planned) == pytest.approx(5, abs=0.01)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ('compute_capability = ">=9.0"', "needs compute capability >=9.0, and the L40S has 8.9"),
        ("gpus = 2", "it needs 2 GPUs, and has 1"),
        ('model = "m"', "1 worker x 45.03 GiB (m, 30 layers)"),
        ('workers = [{ model = "absent" }, { memory = "50GiB" }]', "50 GiB on one L40S"),
        ('model = "m"\nlayers = 4', None),
        ('compute_capability = [8.9, "9.0"]', None),
        ('model = "absent"', None),
    ],
)
def test_only_a_proof_or_a_declaration_leaves_a_test_out(project, configure, keys, reason):
    write_config(project.root / "m", LARGE)
    configure(stage("one", "l40s", "test_a.py::test_big"), BIG, keys)
    assert [reason in one for one in left_out(project)] == [True] * bool(reason)


def test_a_serving_config_gives_workers_layers_and_backend(project, configure, findings):
    write_config(project.root / "models/m", LARGE)
    declared = 'attn_backends = { TRTLLM = ">=9.0", FLASHINFER = ">=8.0" }'
    keys = f'serving_config = "s.yaml"\n[fit]\nmodels = ["models"]\n{declared}'
    configure(stage("one", "l40s", "test_a.py::test_big"), BIG, keys)
    roles = "context_servers: &c {num_instances: 2}\ngeneration_servers: {<<: *c}\nmodel: m\n"
    project.write("s.yaml", roles + "model_kwargs: {num_hidden_layers: 10}")
    ((_, _, message),) = findings("unfit")
    assert "4 workers x 15.03 GiB (m, 10 layers)" in message
    assert "with at most 7 layers and the attention backend FLASHINFER" in message
    project.write(
        "s.yaml", roles + "model_kwargs: {num_hidden_layers: 7}\nattn_backend: flashinfer"
    )
    assert left_out(project) == []
    project.write("s.yaml", roles + "tensor_parallel_size: many")
    assert "s.yaml:4: tensor_parallel_size must be" in project.plan().stderr
    assert [one[:2] for one in findings("unreadable-file")] == [("error", "s.yaml:4")]


@needs_corpus
@pytest.mark.parametrize("name", ["conditional", "cache_reuse"])
def test_two_copies_of_deepseek_lite_on_one_l40s(project, configure, name):
    folder = CORPUS / "tensorrt-llm/tests/integration/defs/disaggregated/test_configs"

    def reasons(more, pool="l40s"):
        keys = f"""serving_config = "{folder}/disagg_config_{name}_deepseek_v3.yaml"
            model = "{CORPUS}/models/DeepSeek-V3-Lite"
            {more}"""
        configure(stage("one", pool, "test_a.py::test_big"), BIG, keys)
        return "".join(left_out(project))

    declared = 'layers = 4\nattn_backends = { TRTLLM = ">=9.0" }'
    assert "2 workers x 50.35 GiB" in reasons("")
    assert reasons("layers = 4") == ""
    assert "backend TRTLLM needs compute capability >=9.0, and the L40S has 8.9" in reasons(
        declared
    )
    assert reasons(declared, "h100") == reasons(f'{declared}\nattn_backend = "FLASHINFER"') == ""


def test_a_waiver_is_needless_only_if_all_that_it_hides_is_unfit(project, configure, findings):
    stages = stage("L40S", "l40s", "test_a.py") + weekly("test_a.py")
    configure(TWO_WORKERS, stages, '[tests]\nwaivers = "w.txt"')
    for line, is_needless in [
        ("full:L40S/test_a.py::test_big", True),
        ("full:L40S/test_a.py::test_big[1]", True),
        ("full:L40S/test_a.py", False),
        ("test_a.py::test_big", False),
    ]:
        project.write("w.txt", f"{line} SKIP (too large)")
        assert [one[1] for one in findings("needless-waiver")] == ["w.txt:1"] * is_needless, line


def test_check_says_what_it_cannot_decide(project, configure, findings):
    write_config(project.root / "m").joinpath("model.safetensors").write_text("broken")
    typo = '[[requirement]]\ntests = "test_a.py::test_bgi*"\ngpus = 2\n'
    configure(BIG, 'model = "m"\n', typo, stage("one", "l40s", "test_a.py"))
    assert [one[1] for one in findings("stale-requirement")] == ["testyard.toml:12"]
    assert "m/model.safetensors" in findings("damaged-model")[0][2]
    assert "so they run" in findings("cannot-tell")[0][2]
    assert project.plan().json["stages"][0]["unfit_inside"][0]["tests"].endswith("bgi*")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("", ":9: this requirement asks for nothing"),
        ('workers = [{ memroy = "1GiB" }]', ":11: unknown key 'memroy' in a worker"),
        ("workers = [{ count = 2 }]", ":11: a worker has no size"),
        ("workers = [{ memory = 38 }]", ":11: memory: '38' is not a size"),
        ('workers = [{ memory = "1GiB", model = "m" }]', ":11: a worker has both"),
        ('[[requirement.workers]]\nmodel = "m"\ntp = 0', ":13: tp must be"),
        ('compute_capability = "sm90"', ":11: 'sm90' names no compute capabilities"),
        ('compute_capability = "9.0,10.0"', ":11: '9.0,10.0' names no compute capabilities"),
        ('model = "m"\ndtype = "fp7"', ":12: dtype cannot be 'fp7'"),
        ('serving_config = "gone.yaml"', ":11: there is no file gone.yaml"),
    ],
)
def test_a_bad_requirement_is_refused_with_its_line(project, configure, keys, said):
    configure(BIG, f"{keys}\n", stage("one", "l40s", "test_a.py"))
    answer = project.plan()
    assert (answer.status, f"testyard.toml{said}" in answer.stderr) == (2, True), answer


def test_the_manuals_examples_load(project):
    guide = (REPOSITORY / "docs/guides/gpu-fit.md").read_text()
    examples = re.findall(r"```toml\n(.*?)```", guide, re.S)
    project.write("test_configs/disagg_config_conditional_deepseek_v3.yaml", "model: m")
    project.config("".join(examples))
    assert (len(examples), project.plan().status) == (3, 0)


def test_several_unfit_tests_of_one_entry_share_a_finding(project, configure, findings):
    project.write("test_a.py", "def test_big_a(): pass\ndef test_big_b(): pass\n")
    configure(TWO_WORKERS, stage("one", "l40s", "test_a.py"))
    ((_, _, message),) = findings("unfit")
    assert message.startswith("test_a.py::test_big_a, test_a.py::test_big_b are unfit on")
