"""What is kept on disk, and the one way that it gets there."""
