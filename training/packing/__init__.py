"""Turns whatever form of a dataset people have into a pack. It needs no torch."""
