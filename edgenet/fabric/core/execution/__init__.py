"""A token's life on this node: the queues, and the work that is given to workers."""
