"""The stages of a qualification, and the Dagster definitions that wrap them."""
