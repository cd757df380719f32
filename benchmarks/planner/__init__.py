"""Time the planner's candidates on seeded shapes, judge its choices, and fit each kernel kind's model of time.

samples.py     the stored times, and the regret of a choice
draw.py        the shapes of each kernel kind
sampler.py     which candidates to time, compiled in parallel
stopwatch.py   their times, from one process that keeps the GPU's queue full
fit.py         the constants that best explain the samples
"""
