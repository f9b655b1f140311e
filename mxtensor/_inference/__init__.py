"""A path that stored pickles name."""
