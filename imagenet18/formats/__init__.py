"""The files that the launcher, the agents and the trainer share."""
