"""A flag for signal handlers to set."""


class SignalFlag:
    """Like `threading.Event`, but with no lock.

    A second signal can run the handler again inside the first, which would deadlock on that lock.
    """

    def __init__(self) -> None:
        self._is_set = False

    def set(self) -> None:
        self._is_set = True

    def is_set(self) -> bool:
        return self._is_set
