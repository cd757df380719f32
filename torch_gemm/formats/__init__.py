"""The forms in which a layer stores its weight."""
