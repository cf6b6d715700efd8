"""Tools for experiments: feeds, local fleets and the simulator, planning, dataflow graphs and CAL."""
