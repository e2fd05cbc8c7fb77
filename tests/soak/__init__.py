"""Mixed traffic under faults, and a model of when memory may be reused."""
