"""A run's life: plan, start, follow, stop, fetch."""
