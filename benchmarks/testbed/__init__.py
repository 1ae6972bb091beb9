"""What the benchmarks and the tests both use, and users do not. It imports nothing from `tests/`."""
