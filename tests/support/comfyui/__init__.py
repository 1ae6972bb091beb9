"""What only the tests need of a ComfyUI server. The server itself is in `benchmarks/testbed`."""
