"""Create, call and delete endpoints from the user's machine. The base install is enough."""
