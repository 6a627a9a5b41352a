"""Placement and schedules: functions from data to data, with no I/O."""
