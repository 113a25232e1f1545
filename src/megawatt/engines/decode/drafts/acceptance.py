"""Chooses a draft's length from how often earlier guesses were right. No timing enters, so seeded runs repeat."""

# Of a step that verifies, in plain steps: it has more columns, and the device idles while the host reads its result.
_VERIFY_COST = 1.35
_WEIGHT = 1 / 8  # of the latest guess in a rate


class Acceptance:
    """Estimates a guess's acceptance rate after none, one and more accepted guesses, since those come in runs."""

    def __init__(self, *rates: float) -> None:
        self._rates, self._run = list(rates), 0

    def note(self, was_right: bool) -> None:
        self._rates[self._run] += _WEIGHT * (was_right - self._rates[self._run])
        self._run = min(self._run + 1, len(self._rates) - 1) if was_right else 0

    def best_length(self, limit: int, token_cost: float) -> int:
        """Returns the length of draft with the most expected tokens for its cost, which is 0 for a plain step."""
        best, best_speed, tokens, chance = 0, 1.0, 1.0, 1.0
        for length in range(1, limit + 1):
            chance *= self._rates[min(self._run + length - 1, len(self._rates) - 1)]
            tokens += chance
            if (speed := tokens / (_VERIFY_COST + length * token_cost)) > best_speed:
                best, best_speed = length, speed
        return best
