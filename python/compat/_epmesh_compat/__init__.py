"""What deep_ep and nixl_ep share. It is private, and may change."""
