"""Times jtile beside its peers. Run `python -m benchmarks.run --help`."""
