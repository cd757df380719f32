"""Speed measurements. docs/performance.md gives the method and the figures.

The modules here are commands, and `measure` races one case for them. They build on `harness`, `rivals`, `workloads` and
`report`, each of which imports only those before it. `planner` fits the models of time.
"""
