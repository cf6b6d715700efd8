"""`outputs.durable`: results and events wait on disk until a broker has acknowledged them."""
