"""The parts that join boards into a fleet: the topology, the core's decisions, and the MQTT transport."""
