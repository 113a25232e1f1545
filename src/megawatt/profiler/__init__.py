"""Where a program's time, bytes and joules go, and what would save the most."""
