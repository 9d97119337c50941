"""The just-in-time dispatcher: runs the graphs that TorchDynamo hands to `optimize` and to `torch.compile`."""
