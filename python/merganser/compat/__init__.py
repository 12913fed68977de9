"""Other libraries' interfaces on Merganser's kernels, so that changing one import is enough.

Where the import cannot be changed, `install` offers them under the libraries' own names.
"""

from merganser.compat._aliases import install, uninstall

__all__ = ["install", "uninstall"]
