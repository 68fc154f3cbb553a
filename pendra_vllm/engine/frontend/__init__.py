"""What runs before the engine, or in front of it: its arguments, and private markers."""
