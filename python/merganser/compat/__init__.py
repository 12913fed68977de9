"""Other libraries' interfaces on Merganser's kernels, so that changing one import is enough."""
