"""Weights on disk, in formats that other tools read."""
