"""Other projects' interfaces, translated to ours."""
