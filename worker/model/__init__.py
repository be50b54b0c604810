"""Find the model and its adapters, check them, and describe them in one frozen `Model`."""
