"""What `edgenet check` says of a topology, a bundle or a graph."""
