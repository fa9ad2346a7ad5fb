"""Takes over the passes of earlier runs.

`offers` finds them before a stage runs, and `lending` makes the `record` that the stage leaves.
`inputs` and `outside` say what must be equal. `affected` lets a pass serve another tree.
"""
