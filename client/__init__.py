"""The clients, and the probe's measurements."""
