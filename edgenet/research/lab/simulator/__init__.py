"""Fleets of real cores on a fake clock."""
