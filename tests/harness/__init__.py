"""What the tests share.

A test names its configs with `catalogue.cases`, and gets a `case` for each config and back end.
`case()` builds a cache. `hybridstate.testing.driver.Driver` runs steps on that cache and checks
them against the oracle. Its subclass `token_driver.TokenDriver` is for tests that need token ids,
the outputs of attention, or one model on several ranks.
"""
