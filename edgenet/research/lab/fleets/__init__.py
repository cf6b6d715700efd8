"""Running a feed for real: in one process, on local processes, or on agents that are already running."""
