"""`merganser selftest`: the test suite's samples, on the user's own machine."""
