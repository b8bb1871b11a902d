"""Prints the table of docs/performance.md, or the parts of it that are named."""

import sys

import fairness
import layer
import proof
import serving
import speculation
from harness import print_table

import router

PARTS = {
    part.__name__: part.rows for part in (serving, speculation, router, proof, fairness, layer)
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"there is no part {unknown.pop()}; there are {', '.join(PARTS)}")
    print_table(row for name in sys.argv[1:] or PARTS for row in PARTS[name]())
