"""Plans: looking at them (`plans`), racing them (`timing`, `tune`, `tuning_file`) and compiling them (`warmup`)."""
