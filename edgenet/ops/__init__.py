"""Watching, diagnosing and steering a fleet that is running."""
