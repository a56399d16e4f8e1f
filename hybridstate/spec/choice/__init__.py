"""How a step turns logits into tokens, with each row's own settings.

All of it can be captured in a CUDA graph, and none of it waits for the device. Logits are
`[rows, nodes, vocabulary]`. A *score* is a logit after its penalties, and a token's *weight* is its
probability relative to the likeliest token's.
"""
