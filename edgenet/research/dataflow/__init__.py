"""VR-PRUNE-E dataflow: graphs, their analysis, the runtime and interface ports. Users import `edgenet.dataflow`."""
