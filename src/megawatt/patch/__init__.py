"""optimize, restore, explain and verify. No layer below this one knows transformers."""
