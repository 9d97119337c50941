"""A compiled model as C source and objects. The C that every model shares is in the folder `c`."""
