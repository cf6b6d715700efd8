"""Measuring or predicting how long a model's blocks take on each node."""
