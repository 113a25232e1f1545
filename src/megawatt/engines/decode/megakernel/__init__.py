"""A whole decoding step as one persistent kernel, for Hopper. step.cu tells the plan."""
