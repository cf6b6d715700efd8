"""Feeds: which input arrives at which source and when, and the player that gives the inputs to a node."""
