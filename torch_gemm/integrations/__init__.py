"""What tgemm adds to other libraries, a folder each. No other part of the package imports them."""
