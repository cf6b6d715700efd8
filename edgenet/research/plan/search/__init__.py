"""The methods that choose a node for each block."""
