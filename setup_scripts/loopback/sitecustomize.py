"""Keeps torch's rendezvous on the loopback interface, when all of a run's nodes are one machine.

torch's launcher listens on every interface, without authentication, and has no option against it.
Its store is shared by port within a process, so one made here first, on a socket of our own, is
the one that it uses. Python loads this file at start-up, since its folder is on PYTHONPATH.
"""

import importlib
import os
import sys

_LAUNCHERS = ("torch.distributed.launch", "torch.distributed.run")

# Load the sitecustomize that this one hides, if there is one.
_ours = sys.modules.pop(__name__)
_folder = os.path.dirname(__file__)  # noqa: PTH120 (pathlib would slow every start-up)
sys.path[:] = [path for path in sys.path if path != _folder]
try:
    importlib.import_module(__name__)
except ModuleNotFoundError:
    pass
finally:
    sys.modules[__name__] = _ours  # which keeps the store alive

if len(sys.orig_argv) > 2 and sys.orig_argv[2] in _LAUNCHERS:
    _flags = dict(word.partition("=")[::2] for word in reversed(sys.orig_argv))
    if _flags.get("--node_rank") == "0":
        import socket

        from torch.distributed import TCPStore

        _address = _flags["--master_addr"], int(_flags["--master_port"])
        store = TCPStore(
            *_address,
            is_master=True,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=socket.create_server(_address, backlog=4096).detach(),
        )
