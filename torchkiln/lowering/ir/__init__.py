"""The form between the torch dialect and the code that we emit: what patterns build, and what fusion reads."""
