"""Fast generation: records one decoding step of a model, and replays it for each token. Start at `compile.py`.

Four words recur here. A *step* is one call of the model's `forward` on a few new tokens. A *tape* is the list of
kernels that a step ran. *Stock* code is that of torch, transformers, PEFT and this package, and all other code is
*foreign*. A *twin* is a shallow copy of a module, which shares its weights and can be changed without touching the
original.
"""
