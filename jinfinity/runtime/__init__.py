"""Runs schedules, with disk, host and device working at once."""
