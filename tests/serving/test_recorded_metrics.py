def test_numbers_given_to_record_property_are_stored_with_unit_and_direction(project):
    project.tests(
        """
        def test_speed(record_property):
            record_property("plain", 3)
            record_property("decode (tok/s)", 1.5)
            record_property("step (ms)", 9)
            record_property("step (ms)", 7)
            record_property("peak (GiB, lower is better)", 2)
            record_property("accuracy (higher is better)", 0.9)
            record_property("owner", "kernels")
            record_property("is_fused", True)
            record_property("loss", float("nan"))
            record_property("huge", 10**400)
        def test_silent(): pass
        """
    )
    run = project.run()
    assert run.status == 0, run
    assert "loss is not finite" in run.remarks
    stored = project("show", "--json").tests
    assert {tuple(one.values()) for one in stored["test_a.py::test_speed"]["metrics"]} == {
        ("plain", 3, "", None),
        ("decode", 1.5, "tok/s", "higher"),
        ("step", 7, "ms", "lower"),
        ("peak", 2, "GiB", "lower"),
        ("accuracy", 0.9, "", "higher"),
    }
    assert stored["test_a.py::test_silent"]["metrics"] == []
