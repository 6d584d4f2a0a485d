"""The replay gates: does each stage follow from its inputs, as declared?"""
