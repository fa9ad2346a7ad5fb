"""What `run --base` says of the base's earlier runs."""

TESTS = "import time\ndef test_a(): time.sleep(%d)\ndef test_b(): 1 / 0\ndef test_c(): %s\n"


def test_a_run_is_told_what_is_slower_than_on_the_base_and_what_fails_there_too(project):
    project.write(".gitignore", "__pycache__\n")
    project.config('[[stage]]\nname = "tests"\n')
    project.write("test_a.py", TESTS % (0, "pass"))
    base = project.commit()
    assert project.run().status == 1
    project.write("test_a.py", TESTS % (3, "1 / 0"))
    project.commit()
    said = project.run("--base", base).stdout
    assert "the base fails 1 of these tests too" in said and "test_a.py::test_b (run 1)" in said
    assert "clearly slower or faster than on the base: 1 test" in said
