"""Products, convolutions, attention and recurrent layers."""
