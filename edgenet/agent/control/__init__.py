"""What changes a running node: both ends of an operator's orders, and the node's own file."""
