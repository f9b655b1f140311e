"""A checkpoint's files and folders, whatever tensors they hold."""
