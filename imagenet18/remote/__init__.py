"""Runs commands and reaches files on a node, over SSH or on this computer."""
