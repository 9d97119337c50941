"""What joins the stages: exports, comparisons with eager, and the torch.compile backend."""
