"""Linear layers with LoRA adapters."""
