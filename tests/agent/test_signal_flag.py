import subprocess
import sys

# Delivers a second SIGTERM at every line of the first one's handling.
PROGRAM = """
import os, signal, sys
from imagenet18.signals import SignalFlag

flag, handled = SignalFlag(), []
signal.signal(signal.SIGTERM, lambda *_: (flag.set(), handled.append(1)))

def trace(*_):
    signal.raise_signal(signal.SIGTERM)
    return trace

sys.settrace(trace)
flag.set()
sys.settrace(None)
print(flag.is_set(), len(handled) > 1)
"""


def test_a_signal_during_the_handling_of_another_does_not_deadlock():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, timeout=60)
    assert done.stdout == b"True True\n"
