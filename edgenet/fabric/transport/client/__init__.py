"""A program's connections to brokers."""
