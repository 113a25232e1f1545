"""Error, time, memory and energy, and the limits of the card."""
