"""The measuring behind `mixed-mla bench`. Private: the command and its JSON are the interface."""
