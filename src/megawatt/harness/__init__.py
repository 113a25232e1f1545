"""Accuracy checks, benchmarks, tuning and demos, driven by the ops' specs and by whole-model workloads."""
