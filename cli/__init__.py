"""The `tensorwire` command: arguments, files and printing."""
