"""Who computes. A back end is a module that keeps `contract.Backend`, and knows no other back end."""
