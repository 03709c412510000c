"""One attention call over many ranks: ring, Ulysses, and both."""
