"""Where copies are kept. `base.py` is the contract for a store below RAM."""
