"""The topology file: its schema, who may pass work to whom, and everything that can be wrong with it."""
