"""The watchdog of a hurried command, whose waits take no time either."""

import runpy

from imagenet18 import polling
from tests.support.hurried import Clock

polling.time = Clock()
runpy.run_module("imagenet18.runs.watchdog", run_name="__main__")
