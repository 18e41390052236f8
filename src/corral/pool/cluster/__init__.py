"""The `ray` backend. Ray only places and carries: on each node an actor starts the same worker as `process`."""
