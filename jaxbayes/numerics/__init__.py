"""Numerical building blocks. Nothing here knows about a statistical model."""
