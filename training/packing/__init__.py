"""Packs a dataset from any of the supported layouts. Needs no torch."""
