"""RVC-CAL programs: reading and checking them, and running them in Python or as generated C."""
