"""The server: methods, dispatch, and the fronts that calls come in through."""
