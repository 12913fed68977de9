"""`merganser bench`. docs/benchmarks.md describes the method."""
