"""The choices that both the API and the command line offer."""

STAGES = ("torch", "graph", "linalg", "tuned")
PRECISIONS = ("f32", "bf16")
QUANTIZE_WITHOUT_DATA = ("dynamic", "weight_int8", "weight_int4", "weight_16bit")
QUANTIZE_MODES = ("static", *QUANTIZE_WITHOUT_DATA)
