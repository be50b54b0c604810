"""What runs on the user's own machine and calls a platform's control API."""
