"""The serving engines' own Python source, loaded without the rest of an engine.

A module for a part of a plug-in has `loaded()`, a context in which the engine can be imported, and
`SCENARIOS`. The source is that of an installed engine, or of the wheels in $MERGANSER_ENGINES.
"""
