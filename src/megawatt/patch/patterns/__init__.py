"""Each pattern recognises modules by their parts, proves the match on a probe, and yields a patch or a refusal."""
