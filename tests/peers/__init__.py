"""Promise 7, and shortages: whatever a peer or the system does, a process errs and goes on."""
