"""Slows the trainer down while the file $THROTTLE exists, so that faults can be timed.

It sleeps at each heartbeat, which changes no result.
"""

import os
import runpy
import sys
import time

_write = os.pwrite


def _slow_write(*arguments):
    if os.access(os.environ["THROTTLE"], os.F_OK):
        time.sleep(0.35)
    return _write(*arguments)


os.pwrite = _slow_write
for _folder in sys.path:  # the network guard, which this file hides
    if _folder.endswith("/guard"):
        runpy.run_path(f"{_folder}/sitecustomize.py")
        break
