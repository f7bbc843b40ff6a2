"""Which rank a process is, how ranks meet, and starting and ending them. Internal."""
