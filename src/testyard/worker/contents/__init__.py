"""Says what lies in a wheel or an image, so that copies of the sources are judged as sources.

`wheel` lists a zip's members, `layers` reads an image, and `manifest` sorts its files. The job
that builds an image runs them, and the engine lists the wheels among its artifacts.
"""
