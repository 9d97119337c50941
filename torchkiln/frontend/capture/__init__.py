"""From the user's model to an ExportedProgram."""
