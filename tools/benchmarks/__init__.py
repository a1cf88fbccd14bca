"""Measurements that the manual quotes. Run one as `python -m tools.benchmarks.NAME --help`."""
