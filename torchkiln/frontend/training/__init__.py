"""Forward, backward and update as methods."""
