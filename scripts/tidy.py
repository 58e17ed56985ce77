"""Runs clang-tidy on the build's targets, or on those whose folder matches a regular expression.

Each run spends ten seconds on LibTorch's headers, so a target's unity files are checked as one.
"""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def units_in(build: Path) -> dict[Path, list[Path]]:
    units: dict[Path, list[Path]] = defaultdict(list)
    for command in json.loads((build / "compile_commands.json").read_text()):
        file = Path(command["file"])
        if file.name not in ("pch.cpp", "cmake_pch.hxx.cxx"):
            units[file.parent if file.parent.name == "Unity" else file].append(file)
    return units


def is_clean(files: list[Path]) -> bool:
    others = [f"--extra-arg=-include{file}" for file in files[1:]]
    result = subprocess.run(
        ["clang-tidy", "-quiet", "-p", "build", *others, files[0]],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode != 0:
        print(result.stdout, flush=True)
    return result.returncode == 0


def main() -> int | str:
    pattern = sys.argv[1] if len(sys.argv) > 1 else ""
    units = [
        files for key, files in units_in(Path("build")).items() if re.search(pattern, str(key))
    ]
    if not units:
        return f"no target matches {pattern!r}"
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = list(pool.map(is_clean, sorted(units, key=len, reverse=True)))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
