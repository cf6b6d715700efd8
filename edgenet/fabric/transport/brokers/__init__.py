"""Starting a broker on this machine, and configuring Mosquitto."""
