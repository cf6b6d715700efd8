"""The pictures and labels that a build learns from."""
