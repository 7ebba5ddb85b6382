"""Benchmarks beside peers: `python -m bench [NAME ...]`."""
