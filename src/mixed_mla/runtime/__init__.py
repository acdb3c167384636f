"""From a public call to a launch."""
