"""One forward pass, and the cache that it reads and writes."""
