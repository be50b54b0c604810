"""Account for every tensor before any weights load, and repair what has one right reading."""
