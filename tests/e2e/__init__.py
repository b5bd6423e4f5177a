"""A package, so that its services stop before the other tests begin."""
