"""The passes between the patterns and the emitter."""
