"""Shares the terminal between the hosts that have a question for the user."""

import os
import threading

TERMINAL = "/dev/tty"  # where ssh prompts, whatever its input and output are

one_at_a_time = threading.Lock()
# Held while ssh has the terminal. A live display takes it to draw, or it would erase the prompt.
screen = threading.Lock()


def can_prompt() -> bool:
    """Whether there is a terminal, and we are not a background job, which a prompt would stop."""
    if not (os.isatty(0) or os.isatty(2)):  # a script has taken both
        return False
    try:
        descriptor = os.open(TERMINAL, os.O_RDWR)
    except OSError:
        return False
    try:
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    finally:
        os.close(descriptor)
