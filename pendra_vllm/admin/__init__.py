"""What the command line and the console both do. Each call blocks the thread that makes it."""
