"""Runs on each node, detached from the laptop, and answers for that node's workers."""
