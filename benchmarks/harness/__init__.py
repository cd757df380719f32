"""What all benchmarks are made of: cases, kinds of work, random inputs, and child processes."""
