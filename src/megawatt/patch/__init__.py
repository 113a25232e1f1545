"""optimize, restore, explain and verify."""
