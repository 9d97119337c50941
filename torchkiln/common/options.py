"""The choices that both the API and the command line offer."""

STAGES = ("torch", "graph", "linalg", "tuned")
PRECISIONS = ("f32", "bf16")
