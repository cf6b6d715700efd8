"""Changes a running node: sends and follows an operator's orders, and reloads the node's topology file."""
