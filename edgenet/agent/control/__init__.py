"""What changes a running node: an operator's orders, experiments and measurements, and its own file."""
