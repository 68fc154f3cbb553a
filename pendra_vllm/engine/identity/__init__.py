"""What goes into a key: the namespace, the weights, adapters and request inputs."""
