"""The engines' own classes, on deep_ep and nixl_ep. scripts/test-engines runs these tests."""
