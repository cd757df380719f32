"""The work that is timed. `kinds` lists each kind by the name that a case gives it."""
