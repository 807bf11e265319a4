"""How each kind of file is split into rows."""
