"""What the keeper can tell of the traffic. None of it decides what is held."""
