"""Suites: expand bench.toml into jobs, and run them locally or on a cluster."""
