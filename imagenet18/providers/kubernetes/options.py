"""Kubernetes's options, and the handle by which a run's objects are found again."""

import re
from dataclasses import dataclass
from typing import Self

from imagenet18.declarations import Scope, option
from imagenet18.formats.files import known_fields
from imagenet18.formats.record import Handle, RunRecord
from imagenet18.paths import located
from imagenet18.plan.options import CHANGEABLE, SIZING, seconds_in
from imagenet18.providers.kubernetes.overlay import read_overlay
from imagenet18.providers.scheduler import SchedulerOptions
from imagenet18.store.s3 import split_url


def _check_name(name: str) -> None:
    if name and not re.fullmatch(r"[a-z\d]([a-z\d.-]{0,251}[a-z\d])?", name, re.ASCII):
        raise ValueError("a Kubernetes name has lower-case letters, digits, '-' and '.'")


def _check_image(image: str) -> None:
    if not re.fullmatch(r"\w[\w.:/@+-]*", image, re.ASCII):
        raise ValueError("write [REGISTRY/]NAME[:TAG]")


def _check_size(size: str) -> None:
    if not re.fullmatch(r"[1-9]\d*[MGT]i?", size, re.ASCII):
        raise ValueError("give a size as Kubernetes does, such as 512Mi or 16Gi")


def _check_timeout(text: str) -> None:
    if seconds_in(text) < 5:
        raise ValueError("give a time of 5 s or more, such as 10m")


@dataclass(frozen=True)
class KubernetesOptions(SchedulerOptions):
    context: str | None = option(
        None, "Use this kubectl context.", "NAME", left_out="the current one", **SIZING
    )
    namespace: str | None = option(
        None,
        "Create the Job in this namespace.",
        "NAME",
        left_out="the context's",
        check=_check_name,
    )
    image: str | None = option(
        None,
        "The container image, which must have torch.",
        "IMAGE",
        check=_check_image,
        **CHANGEABLE,
    )
    volume: str | None = option(
        None,
        "Keep results and data on this PersistentVolumeClaim, at /volume.",
        "CLAIM",
        check=_check_name,
    )
    queue: str | None = option(
        None, "Submit to this Kueue queue.", "NAME", check=_check_name, **CHANGEABLE
    )
    pod_overlay: str | None = option(
        None, "Merge this YAML into the pods' spec.", "FILE", anchor=read_overlay, **CHANGEABLE
    )
    memory: str | None = option(
        None,
        "The memory to request for each pod, with its /dev/shm.",
        "SIZE",
        left_out="16Gi a GPU",
        check=_check_size,
        **CHANGEABLE,
    )
    shm: str | None = option(
        None,
        "The size of each pod's /dev/shm.",
        "SIZE",
        left_out="8Gi a GPU",
        check=_check_size,
        **CHANGEABLE,
    )
    start_timeout: str = option(
        "10m",
        "Give up if only some pods have started after this long.",
        "TIME",
        check=_check_timeout,
        **CHANGEABLE,
    )
    wheelhouse: str | None = option(None, "", anchor=located)  # described with the other providers'
    output: str | None = option(
        None, "", check=lambda url: url and split_url(url), scope=Scope.FIND
    )
    profile: str | None = option(None, "", scope=Scope.FIND)
    region: str | None = option(None, "", scope=Scope.FIND)


@dataclass(frozen=True)
class KubernetesHandle(Handle):
    context: str | None = None  # as at the launch, since kubectl's current one may change
    namespace: str | None = None
    job: str = ""
    exclusive: bool = False  # the volume can be mounted on one node at a time
    signs_cache: bool = False  # so the Job has a Secret, even without --secret
    active: bool = False  # the Job may exist
    has_files: bool = False  # the run is known to have written to the volume
    image: str | None = None  # the last one that is known to start, for the transfer pod

    @classmethod
    def of(cls, record: RunRecord) -> Self:
        return cls(**known_fields(cls, record.handle))
