"""A worker's side: moves blocks between its pool and the keeper's segments."""
