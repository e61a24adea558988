"""Long-running tests with kills and faults. Each keeps a ledger, and fails if anything is lost or repeated."""
