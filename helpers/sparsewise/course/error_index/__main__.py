"""Run this from the repository's root."""

from pathlib import Path

from .pages import INDEX, START, write

if __name__ == "__main__":
    write(Path())
    print(f"Wrote {INDEX} and {START}")
