"""What crosses the network: topics, messages and tensor encodings. It does no I/O and knows no policy."""
