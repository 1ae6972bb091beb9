"""Tools that measure or predict: the planner, the benchmark, the profiler and the selftest."""
