"""From an ExportedProgram to a functional graph."""
