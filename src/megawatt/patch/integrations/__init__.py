"""The code that knows transformers, diffusers, peft or accelerate. None of them is imported before it is needed."""
