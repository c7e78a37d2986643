"""How each kind of problem is built for a run, described in its directory, and restored."""
