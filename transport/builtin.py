"""The names of the methods that every server has."""

PREFIX = "tensorwire."
DESCRIBE = PREFIX + "describe"
STATS = PREFIX + "stats"
ECHO = PREFIX + "echo"
