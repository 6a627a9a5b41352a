"""Routed reads: decodes with a mixture of experts by reading only those that the routers choose."""
