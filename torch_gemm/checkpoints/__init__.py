"""Between a checkpoint's tensors and a `Weight`. Nothing here imports a model library.

`reading` takes the usual layouts, through `published` and `groups`. `layers` adds the rarer ones, given a layer's shape
and what `schemes` finds in a config, and `mixtures` brings experts to one form. `state_dicts` is our own form, and
`compressed_tensors` writes that package's.
"""
