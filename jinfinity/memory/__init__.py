"""The device, host and NVMe tiers, and the buffers that pass between them."""
