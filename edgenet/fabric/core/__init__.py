"""An agent's decisions. The core takes an event and the time and returns instructions; it does no I/O."""
