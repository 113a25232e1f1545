"""Each pattern recognises modules by their parts, and yields a patch or the reason for none."""
