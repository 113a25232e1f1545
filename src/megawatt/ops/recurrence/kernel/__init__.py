"""The kernels of the chunked recurrence. docs/architecture.md derives their formulas."""
