"""Adding up what tasks return."""


def add_each(first: tuple, second: tuple) -> tuple:
    """Entry by entry: arrays are summed, and lists are joined."""
    return tuple(one + other for one, other in zip(first, second, strict=True))
