"""The measuring behind `mixed-mla quality`. Private: the command and its JSON are the interface."""
