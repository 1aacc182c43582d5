"""Checks that this node, with its own credentials, can write the results and read the data."""

from imagenet18.errors import Error, UnreachableError
from imagenet18.formats.job import NodeJob
from imagenet18.polling import poll
from imagenet18.store import list_data, open_store

_SECONDS = 30  # a new policy takes some seconds to apply


def check_stores(job: NodeJob) -> None:
    for _ in poll(_SECONDS):
        try:
            return _use_stores(job)
        except UnreachableError as error:
            problem = error.problem
    raise Error(problem)


def _use_stores(job: NodeJob) -> None:
    if job.upload_to:
        store, name = open_store(job.upload_to, region=job.region), f".check-{job.node}"
        store.write(name, b"ok")
        store.read(name)
    if job.data and job.data.source:
        for url, file, _ in list_data(job.data.source, job.data.variants, region=job.region):
            if file.size:
                open_store(url, region=job.region).read(file.name, limit=1)
                break
