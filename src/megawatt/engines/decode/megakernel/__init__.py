"""A whole decode step as one persistent kernel. step.cu opens with the plan."""
