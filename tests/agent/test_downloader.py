import os
import time
from pathlib import Path

from imagenet18.agent.downloader import DataDownloader
from imagenet18.formats.job import DataSpec


def test_a_copier_that_hangs_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.chdir(tmp_path)
    os.mkfifo("job.json")  # the copier waits on it for ever
    downloader = DataDownloader(DataSpec("s3://bucket/data", "cache", "dataset", [""]), 1)
    try:
        assert (downloader.busy, downloader.problem()) == (True, None)
        long_ago = time.time() - 3600
        os.utime("data-moving", (long_ago, long_ago))
        assert "has not moved for 360" in downloader.problem()
    finally:
        downloader.cancel()
