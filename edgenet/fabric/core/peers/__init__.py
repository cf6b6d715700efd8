"""The other nodes: what is known of them, and the messages to and from them."""
