"""What makes several boards one fleet: the topology, the core that decides, and the way over MQTT."""
