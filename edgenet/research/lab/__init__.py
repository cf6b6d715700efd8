"""Experiments: traces, feeds, fleets on one machine, and the files that record a run."""
