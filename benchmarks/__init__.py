"""Benchmarks of xfer against baseline tools. Each `bench_*` module defines `main(options)`."""
