"""Lets NCCL load its EFA plugin, aws-ofi-nccl, on a node that has an EFA device.

The plugin opens `libcudart.so`, but the CUDA wheel has only a versioned name such as
`libcudart.so.13`. If that fails, or the plugin is not found, NCCL falls back to TCP.
"""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

from imagenet18.formats.files import replacing
from imagenet18.formats.job import EFA_FOLDER

_RDMA_DEVICES = Path("/sys/class/infiniband")
_INSTALLED = Path("/opt/amazon")
_LIBRARIES = ("ofi-nccl/lib*/**/libnccl-net*.so", "efa/lib*/libfabric.so*")
_LINK_FOLDER = Path(EFA_FOLDER)


def prepare(env: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Links torch's CUDA runtime, and returns the variables to add. Without EFA it does nothing.

    `env` is the workers' environment, and `folder` is where they start.
    """
    if not any(link.resolve().name == "efa" for link in _RDMA_DEVICES.glob("*/device/driver")):
        return {}
    paths = [env.get("LD_LIBRARY_PATH", "")]
    if runtime := _find_cuda_runtime(env, folder):
        with replacing(_LINK_FOLDER / "libcudart.so") as tmp:
            tmp.symlink_to(runtime.resolve())
        paths.insert(0, str(_LINK_FOLDER.absolute()))
    # The installer lists these in ld.so.conf, but a container may only mount them. They go last,
    # so that a user's own build wins.
    paths += [str(file.parent) for name in _LIBRARIES for file in sorted(_INSTALLED.glob(name))]
    variables = {
        "LD_LIBRARY_PATH": os.pathsep.join(dict.fromkeys(filter(None, paths))),
        # With huge pages, a loader's fork can fail with "Cannot allocate memory".
        "FI_EFA_USE_HUGE_PAGE": env.get("FI_EFA_USE_HUGE_PAGE", "0"),
    }
    return {name: value for name, value in variables.items() if value}


def find_torch(env: Mapping[str, str], folder: Path) -> Path | None:
    """Returns the folder of the workers' torch, without importing it."""
    PathFinder.invalidate_caches()  # `--pip` may just have installed it
    spec = PathFinder.find_spec("torch", list(map(str, _python_path(env, folder))))
    return Path(spec.origin).parent if spec and spec.origin else None


def _python_path(env: Mapping[str, str], folder: Path) -> list[Path]:
    theirs = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    return [Path(os.path.normpath(folder / path)) for path in theirs] + list(map(Path, sys.path))


def _find_cuda_runtime(env: Mapping[str, str], folder: Path) -> Path | None:
    """Returns the libcudart that torch loads."""
    torch, python_path = find_torch(env, folder), _python_path(env, folder)
    major = torch and _cuda_major(torch)
    if not (torch and major):
        return None
    folders = [
        torch / "lib",
        *(lib for site in (torch.parent, *python_path) for lib in site.glob("nvidia/*/lib")),
        Path(sys.prefix, "lib"),  # conda's
    ]
    found = (file for folder in folders for file in folder.glob(f"libcudart*.so.{major}"))
    return next(found, None)


def _cuda_major(torch: Path) -> str | None:
    with suppress(OSError):
        if found := re.search(r"(?m)^cuda\b.*= *['\"](\d+)\.", (torch / "version.py").read_text()):
            return found[1]
    return None
