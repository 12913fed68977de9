"""The serving engines' own Python source, loaded without the rest of an engine.

Each module here has `loaded()`, a context in which the engine can be imported, and `SCENARIOS`.
The source is that of an installed engine, or of the unpacked wheels in $MERGANSER_ENGINES.
"""
