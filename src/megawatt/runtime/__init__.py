"""Device facts, the choice of backend, and how a kernel is launched and differentiated."""
