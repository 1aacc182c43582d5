"""Jobs that the command line runs as processes, since they need more than the base install."""
