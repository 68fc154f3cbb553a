"""The scheduler's side: which blocks hit, and which are stored."""
