"""The methods that test servers run. Each module has a `register(server)`."""
