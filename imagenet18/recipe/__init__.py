"""Schedules, rings and trainer settings: plain data and pure functions."""
