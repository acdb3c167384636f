"""`python -m mixed_mla` is the `mixed-mla` command."""

from .cli import main

if __name__ == "__main__":
    raise SystemExit(main())
