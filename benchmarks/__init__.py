"""Benchmarks. Each module has `measure()`, which yields figures and raises if a result is wrong."""
