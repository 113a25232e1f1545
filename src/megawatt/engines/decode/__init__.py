"""Token generation: two engines for a step, two samplers, and the loop over them."""
