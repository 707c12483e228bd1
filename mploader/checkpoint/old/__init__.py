"""All that is here only for the states of earlier formats. Each part has a stored state in the tests."""
