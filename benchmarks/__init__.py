"""Benchmarks against other embedded stores. docs/performance.md describes the method."""
