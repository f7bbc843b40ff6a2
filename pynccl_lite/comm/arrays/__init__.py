"""The array libraries, as the rest of the core sees them. None is imported here before the user has imported it.

`layout` reads any array as a pointer and a layout, with `dlpack` for those that offer only that. `streams` knows the
libraries' streams, and `device` their devices.
"""
