"""One module per loader.

Each has `VARIANTS`, the settings that are tried, of which the first is its default, and
`build(workload, variant)`, which returns a function that starts an epoch, or None if the loader
cannot express the workload.
"""
