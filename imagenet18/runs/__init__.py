"""The life of a run, whatever its provider: plan, start, observe, restart, stop and fetch."""
