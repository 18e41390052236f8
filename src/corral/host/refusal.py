"""The exception for a mistake that no restart can cure."""


class Refusal(Exception):
    """The request is mistaken; the simulator is not at fault. The message is for the user."""
