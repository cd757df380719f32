"""What PyTorch's compilers and tracers need to know about the ops."""
