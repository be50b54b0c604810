"""The start as a list of steps, and what those steps need."""
