"""The pages of real runs."""

import html
import re

from prometheus_client.parser import text_string_to_metric_families
from services.dashboard import links

from testyard.dashboard.pages import logs
from testyard.worker import events

CONFIG = """
[tests]
waivers = "waives.txt"

[pool.H100]
gpu = "H100"
gpus_per_node = 2
simulated = true

[[stage]]
name = "unit"
pool = "H100"
gpus = 2
retries = 1
artifacts = ["out/*"]
"""


def figures(web):
    families = text_string_to_metric_families(web.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for one in families for s in one.samples}


def test_a_red_run_and_all_that_leads_from_it(project, serve, tmp_path):
    project.config(CONFIG)
    project.write(
        "waives.txt",
        "test_a.py::test_mended SKIP (<i>was</i> slow)\ntest_a.py::test_broken SKIP (still)\n",
    )
    project.tests(
        """
        @pytest.mark.parametrize("name", ["<i>a/../b?c#d&e</i>"])
        def test_red(name):
            note("tries")
            print("try", noted("tries"), name)
            assert 1 == 2
        def test_report():
            os.makedirs("out", exist_ok=True)
            open("out/<i>report.html", "w").write("<script>alert(1)</script>")
        def test_mended(): pass
        def test_broken(): assert False
        """
    )
    project.commit()
    assert project.run().status == 1
    assert project.run("--waived", "--retries", "0").status == 1
    web, red = serve(), "test_a.py::test_red[<i>a/../b?c#d&e</i>]"

    summary = web.text("/runs/1")
    assert f"1 failure assert 1 == 2 failed {red} unit" in summary
    assert "no earlier result" in summary and "H100 at most 2 GPUs" in summary
    assert re.search(rf"testyard run --stage-list unit --seed \d+ '{re.escape(red)}'", summary)
    result = web.text("/runs/1/result", stage="unit", id=red)
    assert re.search("try 1 .* try 1 <i>.* try 2 .* try 2 <i>", result)
    waived = web.text("/runs/1/tests", outcome="waived")
    assert "test_mended unit <i>was</i> slow (waives.txt:1)" in waived and "test_red" not in waived
    assert "waived tests" in web.text("/") and "1 failure" in web.text("/runs/2")
    assert re.search(
        "Waivers 2 Pass again 1 .* passes again test_a.py::test_mended .* failed test_a.py::test_b",
        web.text("/waivers"),
    )

    answers = web.crawl()
    for answer in answers:
        assert "default-src 'none'" in answer.headers["content-security-policy"]
        if "html" in answer.headers["content-type"]:
            assert "<i>" not in answer.text and " style=" not in answer.text, answer.url
    (download,) = (one for one in answers if "/artifact?" in str(one.url))
    assert download.text == "<script>alert(1)</script>"
    assert download.headers["content-disposition"].startswith("attachment; ")
    assert download.headers["content-type"] == "application/octet-stream"

    assert web.get("/api/runs/1").json() == project("show", 1, "--json").json
    assert web.get("/api/runs").json()["runs"] == project("show", "--list", "--json").json["runs"]
    assert web.get("/api/costs").json() == project("costs", "--json").json
    assert web.get("/api/runs/1/plan").json()["stages"][0]["name"] == "unit"
    assert web.http.post("/api/runs/1").status_code == 405
    assert figures(web)["testyard_last_day_runs", project.root.name, "failed"] == 2

    (folder,) = project.root.glob(".testyard/runs/1-*/*")
    (outside := tmp_path / "outside.log").write_text("not the run's")
    (folder / "output-9.log").symlink_to(outside)
    for name in ("output-9.log", "../../../../../outside.log", outside, "job.json"):
        for path in ("log", "log/raw", "artifact"):
            assert web.get(f"/runs/1/{path}", shard="unit-1", file=str(name)).status_code == 404

    assert project("prune", "--keep", 1).status == 0
    assert "Its logs are gone" in web.text("/runs/1")
    assert "Gone: testyard prune" in web.text("/runs/1/files")
    folder.parent.mkdir(exist_ok=True)
    folder.symlink_to(tmp_path)
    assert web.get("/runs/1/log", shard="unit-1", file="outside.log").status_code == 404


def test_a_pass_says_what_it_leaves_out(project, serve):
    project.config(
        """
        [tests]
        lists = ["list.txt"]

        [pool.H100]
        gpu = "H100"
        gpus_per_node = 1
        simulated = true

        [[stage]]
        name = "unit"
        pool = "H100"
        gpus = 1
        list = "list"
        allow_failure = true
        """
    )
    project.write("list.txt", "test_a.py::test_skips\ntest_a.py::test_old SKIP (bug (7))\n")
    project.tests("def test_skips(): pytest.skip()\ndef test_old(): pass")
    project.commit()
    assert project.run().status == 0
    web = serve()
    for path in ("/", "/runs/1"):
        assert "simulated GPUs with allowed failures" in web.text(path)
    assert "incomplete unit may fail" in web.text("/runs/1")
    assert "status good" not in web.get("/runs/1").text.partition("</h1>")[2]
    assert 'title="simulated unit: incomplete"' in web.get("/commits").text
    assert "not tried test_a.py::test_old bug (7) · list.txt:2" in web.text("/waivers")


def test_an_imported_run_has_results_and_no_logs(project, serve):
    project.tests("def test_red(): pass")
    project.commit()
    case = (
        '<testcase classname="test_a" name="test_red" time="2"><failure message="no"/></testcase>'
    )
    project.write("report.xml", f'<testsuite name="pytest">{case}</testsuite>')
    assert project("import", "junit", "report.xml").status == 0
    web = serve()
    assert "1 failure no failed test_a.py::test_red" in web.text("/runs/1")
    assert "this run was imported" in web.text("/runs/1/files")
    assert len(web.crawl()) > 15


def test_a_run_under_way_then_abandoned_and_its_log_in_pages(project, serve, monkeypatch):
    monkeypatch.setattr(logs, "PAGE", 8192)
    project.config(
        """
        [pool.H100]
        gpu = "H100"
        gpus_per_node = 2
        simulated = true

        [[stage]]
        name = "one"
        pool = ["H100"]
        gpus = 2
        command = "echo begun; echo $$ > $TRACE/held; sleep 600"

        [[stage]]
        name = "later"
        needs = ["H100-one"]
        command = "true"
        """
    )
    run = project.spawn("run")
    project.held("held")
    web = serve()
    assert re.search("running H100-one .* waiting later for H100-one", web.text("/runs/1"))
    assert re.search("simulated 1 2 0 0 .* On H100 .* running H100-one-1", web.text("/pools"))
    now = figures(web)
    assert now["testyard_gpus_held", "H100"] == 2
    assert now["testyard_shards", "local", "waiting"] == 1
    assert web.get("/api/runs/1").json()["finished"] is False
    assert "waiting later-1" in web.text("/pools") and "waiting later-1" in web.text(
        "/runs/1/files"
    )

    (stream,) = project.root.glob(".testyard/runs/1-*/*/events.jsonl")
    for ending, shown in (("failed", "1 failed"), ("passed", "1 flaky"), ("failed", "1 failed")):
        with stream.open("ab") as file:
            file.write(events.encode(events.Finished("H100-one", ending)))
        assert f"All 2 {shown} 1 pending" in web.text("/runs/1/tests")

    (log,) = project.root.glob(".testyard/runs/1-*/*/output.log")
    text = "".join(f"line {number} é\n" for number in range(2000)) + "é" * 9000 + "\n\nend\n"
    log.write_text(text)
    answer, pages = web.get("/runs/1/log", shard="H100-one-1", file=log.name, offset=0), []
    while True:
        pages += re.findall(r'(?s)id="log">\n(.*)</pre>', answer.text)
        if not (later := re.search('rel="next" href="[^"]*(offset=\\d+)', answer.text)):
            break
        answer = web.http.get(next(one for one in links(answer) if one.endswith(later[1])))
    assert len(pages) == 6 and html.unescape("".join(pages)) == text
    assert web.get("/runs/1/log/raw", shard="H100-one-1", file=log.name).text == text
    last = web.text("/runs/1/log", shard="H100-one-1", file=log.name)
    assert "following" in last and last.endswith("é end") and "line 0" not in last

    run.kill()
    run.wait()
    assert "Finish it with testyard resume 1" in web.text("/runs/1")
    assert re.search("stalled later .* running H100-one", web.text("/runs/1"))
    now = figures(web)  # Its job goes on.
    assert (now["testyard_runs", "stalled"], now["testyard_gpus_held", "H100"]) == (1, 2)


def test_a_run_says_what_it_left_aside_and_where_its_setup_failed(project, serve):
    project.config(
        """
        [tests]
        lists = ["unit.yml"]
        [[stage]]
        name = "unit"
        list = "unit"
        backend = "pytorch"
        setup = "echo no driver here; false"
        [[stage]]
        name = "nightly"
        tier = "post_merge"
        command = "true"
        """
    )
    project.write(
        "unit.yml",
        """
        unit:
        - tests: [test_a.py::test_all]
        - condition: {terms: {stage: post_merge}}
          tests: [test_a.py::test_late]
        """,
    )
    project.tests("def test_all(): pass\ndef test_late(): pass")
    assert project.run().status == 1
    web = serve()
    assert "nightly It is not selected: its tier is post_merge." in web.text("/runs/1")
    reason = "test_a.py::test_late needs stage = post_merge, has pre_merge (unit.yml:3)"
    assert reason in web.text("/runs/1/tests", q="late")
    (log,) = (one for one in links(web.get("/runs/1")) if "/log?" in one)
    assert "no driver here" in web.http.get(log).text
    refused = project("show", "--list", "--html", "out.html")
    assert refused.status == 2 and not (project.root / "out.html").exists()


def test_reproduce_names_the_commit_once_head_has_moved_and_the_folder(project, serve):
    project.config('[tests]\nwaivers = "waives.txt"')
    project.write("waives.txt", "test_a.py::test_old SKIP")
    project.tests("def test_red(): assert False\ndef test_old(): assert False")
    commit, web = project.commit(), serve()
    project.run()

    def commands():
        summary = web.text("/runs/1")
        assert f"Reproduce in {project.root} testyard" in summary
        texts = (summary, project("show", 1).stdout)
        return {re.search(r"testyard (run .*?test_red)", text)[1] for text in texts}

    (command,) = commands()
    assert "--commit" not in command
    assert "--waived test_a.py" in web.text("/runs/1/result", id="test_a.py::test_old")
    project.tests("def test_red(): pass")
    project.commit()
    (command,) = commands()
    assert commit in command and project(*command.split()).status == 1
