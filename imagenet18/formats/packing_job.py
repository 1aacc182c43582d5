"""What `data prepare --on-aws` and its script on the rented machine share."""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit, urlunsplit

FILE = "job.json"  # beside the script
ANSWER_FILE = "answer.json"  # among its results: the pack's summary, or a problem and its fix
URL_VARIABLE = "IMAGENET18_SOURCE_URL"  # the secret that holds a signed URL
# The type has 32 vCPUs and 64 GiB. It has no instance store, so the root disk is sized to fit.
MACHINE: dict[str, Any] = {"name": "pack", "instance_type": "c7i.8xlarge", "max_hours": 4.0}


@dataclass(frozen=True)
class PackingJob:
    arguments: dict[str, Any]  # the `prepare` tool's, but for SOURCE and DEST
    scratch: str  # a folder on the machine's large disk
    # For each --labels that is on the user's computer, its gzipped copy beside the script.
    tables: dict[str, str] = field(default_factory=dict)


def is_web_url(source: str) -> bool:
    return bool(re.match(r"(?i)https?://", source))


def public_url(url: str) -> str:
    """Returns a URL without the parts that may be secret: its query and its login."""
    parts = urlsplit(url)
    return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], parts.path, "", ""))
