"""The threads around the core: inference, network, gossip, adaptation and outputs."""
