"""Plain data and plumbing that every stage shares."""
