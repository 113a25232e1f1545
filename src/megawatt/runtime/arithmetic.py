"""Integer arithmetic for grids and tile sizes."""


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def next_power_of_two(n: int) -> int:
    """Returns the smallest power of two that is at least `n`."""
    return 1 << max(int(n) - 1, 0).bit_length()


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
