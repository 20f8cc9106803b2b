"""A module for each command. Its `run` takes that command's settings, does all of the work, and returns the result."""
