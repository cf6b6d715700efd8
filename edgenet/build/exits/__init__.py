"""Placing, training and calibrating the early exits."""
