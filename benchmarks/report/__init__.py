"""Results, and the tables and plots that the docs make of them."""
