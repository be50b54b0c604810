"""Create, call and delete endpoints from the user's machine. This needs only the base install."""
