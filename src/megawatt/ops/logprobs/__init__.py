"""Per-token results of a language model's head, computed without holding its logits."""
