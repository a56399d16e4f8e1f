"""Speed measurements beside other projects' kernels. Run `python -m benchmarks --help`."""
