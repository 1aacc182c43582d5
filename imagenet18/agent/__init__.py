"""Runs on each node, independent of the launcher, and supervises that node's workers."""
