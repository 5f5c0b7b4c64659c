"""Tables on disk, in chunks, with memory-mapped arrays derived from them."""
