"""The version of the package, and of the protocol that it speaks."""

VERSION = "0.1.0"
PROTOCOL = 2


def versions() -> dict[str, str | int]:
    """As `describe` and the probe show them."""
    import platform  # `import tensorwire` loads this module, and needs nothing else.

    return {"tensorwire": VERSION, "protocol": PROTOCOL, "python": platform.python_version()}
