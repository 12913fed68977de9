"""Switches the models of other libraries to Merganser's kernels."""
