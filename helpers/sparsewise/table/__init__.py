"""One state object for each parameter: its moments, row map, counters and backlog."""
