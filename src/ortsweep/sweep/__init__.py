"""The trials of a sweep: expanding a config into them, freezing them for jobs, and successive halving."""
