"""Samples, benchmarks and peers."""

from megawatt.ops.spec import Spec

SPECS: list[Spec] = []
