"""An order of views in which every prefix is spread over the whole capture."""


def list_in_spread_order(count: int) -> list[int]:
    """Return the indices below `count` in bit-reversed order, such as 0, 4, 2, 6, 1, 5, 3, 7."""
    return sorted(range(count), key=lambda index: f"{index:0{count.bit_length()}b}"[::-1])
