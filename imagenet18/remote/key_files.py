"""Explains a refused login by the key files that could not be used."""

from contextlib import suppress
from pathlib import Path

import paramiko

from imagenet18.remote.connection import RefusedError
from imagenet18.remote.endpoint import Endpoint


def none_accepted(endpoint: Endpoint, reasons: list[str]) -> RefusedError:
    return RefusedError(
        "; ".join([f"{endpoint} accepted none of the keys offered", *reasons]),
        "give --ssh-key FILE; with no terminal, a key with a passphrase must be in your ssh agent",
    )


def problems(endpoint: Endpoint, for_paramiko: bool) -> list[str]:
    """Names each key that does not load. ssh reads more formats, and names the rest itself."""
    found = []
    for file in endpoint.key_files:
        try:
            if not file.endswith(".pub"):  # which stands for a key in the agent
                paramiko.PKey.from_path(file)
        except OSError as error:
            found.append(f"cannot load {file}: {error.strerror}")
        except Exception as error:
            if "password" in str(error).lower():
                found.append(f"{file} has a passphrase")
            elif for_paramiko:
                found.append(f"cannot load {file}: it is damaged, or needs OpenSSH's client")
    return found


def has_hardware_key(endpoint: Endpoint) -> bool:
    for file in endpoint.key_files:
        with suppress(OSError):
            if Path(f"{file.removesuffix('.pub')}.pub").read_bytes().startswith(b"sk-"):
                return True
    return False
