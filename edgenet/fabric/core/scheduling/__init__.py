"""Where and in which order work runs, and how confident an exit must be."""
