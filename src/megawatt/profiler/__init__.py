"""The profiler: where a program's time, bytes and energy go, and which changes would save the most."""
