"""Generation, its cache, and sparse feed-forward layers."""
