"""Passes that bring a user's model into one form, and attach the loss."""
