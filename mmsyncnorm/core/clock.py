"""Tells one step from the next, which no layer can see by itself."""


class Clock:
    ticks = 0  # Moves in every backward of a layer, and when a fused model's forward ends.


clock = Clock()
