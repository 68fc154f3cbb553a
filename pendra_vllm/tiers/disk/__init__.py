"""The disk tier: a store on checksummed files."""
