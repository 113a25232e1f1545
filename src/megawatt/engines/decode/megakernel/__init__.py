"""A whole decode step as one persistent kernel, for Hopper. step.cu opens with the plan."""
