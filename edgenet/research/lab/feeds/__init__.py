"""Which input arrives where and when, and playing that into a node."""
