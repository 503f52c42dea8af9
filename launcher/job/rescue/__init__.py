"""After a fault, a rank that is left saves the last finished step. docs/architecture.md has the design."""
