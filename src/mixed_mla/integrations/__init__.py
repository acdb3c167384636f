"""Our decode inside other libraries. Each needs its own extra."""
