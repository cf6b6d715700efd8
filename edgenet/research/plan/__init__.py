"""Plans before deploying: measures a fleet, and chooses where each block of a model, or actor of a graph, runs."""
