"""The debug log in a run's folder: state changes, remote commands and suppressed errors."""

import logging
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

FILE = "debug.log"
_MAX_BYTES = 4 << 20

log = logging.getLogger("imagenet18")
# The folder of the run that this thread is working on. Until it is set, nothing is logged.
run_folder: ContextVar[Path | None] = ContextVar("run_folder", default=None)


class ignoring(suppress):
    """Suppresses errors like `contextlib.suppress`, and logs each one."""

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if suppressed := bool(super().__exit__(kind, error, traceback)):
            log.debug("ignored %s: %s", kind.__name__, error, stacklevel=2)
        return suppressed


class _RunFolderHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not (folder := run_folder.get()):
            return
        with suppress(OSError):  # the disk may be full, or the run deleted
            with (folder / FILE).open("a", errors="replace") as file:
                full = file.tell() > _MAX_BYTES
                file.write(f"{self.format(record)}\n")
            if full:
                (folder / FILE).replace(folder / f"{FILE}.1")


_handler = _RunFolderHandler()
_handler.setFormatter(
    logging.Formatter("%(asctime)s %(process)d %(module)s:%(lineno)d %(message)s")
)
log.addHandler(_handler)
log.setLevel(logging.DEBUG)
log.propagate = False
