"""Warnings that a program may want to filter, or to turn into errors."""


class GatherWarning(UserWarning):
    """An operand is sharded in a way that its operator cannot work on, and so is gathered."""
