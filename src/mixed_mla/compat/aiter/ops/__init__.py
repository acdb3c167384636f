"""Named as in aiter."""
