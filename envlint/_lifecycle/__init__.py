"""Model the order of events in pytest and unittest: collection, fixtures, setup, teardown."""
