"""Weights and optimizer state on disk, in formats that other tools read."""
