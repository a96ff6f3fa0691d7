"""Rewrites jars in place, uncompressed and without the entries that a list rules out.

Usage: trim_jars.py LIST JAR...

Each line of LIST is a regular expression for the start of an entry's name. Across many jars, xz
does several times better than each jar's own compression.
"""

import re
import sys
from pathlib import Path
from zipfile import ZipFile


def trim(jar: Path, unused: re.Pattern[str]) -> None:
    trimmed = jar.with_suffix(".trimmed")
    with ZipFile(jar) as source, ZipFile(trimmed, "w") as target:
        for name in dict.fromkeys(source.namelist()):
            if not unused.match(name):
                target.writestr(name, source.read(name))
    trimmed.replace(jar)


def main() -> None:
    rules, *jars = map(Path, sys.argv[1:])
    lines = [line for line in rules.read_text().splitlines() if line and not line.startswith("#")]
    unused = re.compile("|".join(lines))
    for jar in jars:
        trim(jar, unused)


if __name__ == "__main__":
    main()
