"""One module for each client's request and response format."""
