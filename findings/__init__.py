"""What the suite has found in other projects' kernels: a folder for each, and the tools that read them."""
