"""Turns options into a frozen plan, and a plan into each node's command."""
