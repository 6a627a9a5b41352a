"""Runs a split optimizer on chunks."""
