"""What torch.compile and torch.export need from the transforms, and our compiler passes."""
