"""Which layers and tokens of two models are compared, and the projectors between them."""
