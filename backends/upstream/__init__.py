"""Adapters for other projects' kernels, each of which calls the installed package: docs/results.md."""
