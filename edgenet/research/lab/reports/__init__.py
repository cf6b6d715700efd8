"""The figures and files that a run leaves."""
