"""Benchmarks against baselines. Run `python -m benchmarks [GROUP...]` on an idle machine."""
