"""Checks that Rust and Java agree on every native method, callback, event and error code.

Usage: check_jni.py JAVAP, after Gradle's testClasses.

The JVM links a native method by its name alone, so one whose parameters differ on the two sides
loads, and reads rubbish.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RUST = {path.stem: path.read_text() for path in sorted((ROOT / "src/jvm").glob("*.rs"))}
CORE = ROOT / "java/core/src/main/java/io/ctxpool"

# This module's native methods are JNA's, for other libraries than ours.
NOT_JNI = "djl"

# Descriptors of the types in convert.rs, as patterns. An `Object` is any reference.
TYPES = {
    "()": "V",
    "bool": "Z",
    "u8": "B",
    "i16": "S",
    "i32": "I",
    "i64": "J",
    "u64": "J",
    "f32": "F",
    "f64": "D",
    "DType": "I",
    "Option<Duration>": "J",
    "Shape": r"\[J",
    "String": "Ljava/lang/String;",
    "Object": r"(?:\[+[A-KM-Z]|\[*L[^;]+;)",
}

# The classes whose methods each Rust file calls.
CALLEES = {
    "allocator": ["LibraryCall"],
    "bridge": ["Errors"],
    "checkpoints": ["Callbacks", "Operation"],
    "compute": ["Interop$Block"],
    "embedder": ["Hooks"],
}

# For each of Rust's names, what Java must do with its code.
EVENTS = {
    "Stop": "return",
    "GateChanged": "signalGateChange",
    "Collect": "collect",
    "Wake": "wake",
    "Done": "complete",
    "Log": "LOG",
    "Checkpointed": "CheckpointEvent",
    "Moved": "ResidencyEvent",
}
ERRORS = {
    "WouldBlock": "Blocked",
    "InvalidArgument": "IllegalArgumentException",
    "InvalidState": "IllegalStateException",
    "PoolTimeout": "PoolTimeoutException",
    "OutOfMemory": "OutOfDeviceMemoryException",
    "Checkpoint": "CheckpointException",
    "Fatal": "FatalDeviceException",
    "Numerical": "NumericalException",
    "Cancelled": "CancellationException",
    **dict.fromkeys(["Unsupported", "Compile", "Driver", "Internal"], "GpuException"),
}

# A class, a method's name, its descriptor and its modifiers.
Method = tuple[str, str, str, list[str]]


def java_methods(javap: str) -> list[Method]:
    files = ROOT.glob("java/*/build/classes/java/*/io/ctxpool/**/*.class")
    classes = [str(file) for file in files if file.relative_to(ROOT).parts[1] != NOT_JNI]
    command = [javap, "-J-XX:TieredStopAtLevel=1", "-private", "-s", *classes]
    listing = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    types = r"^(?:\w+ )*(?:class|interface) io\.ctxpool\.([\w.$]+).*\{$([\s\S]*?)^\}"
    methods = r"^  (.*) ([\w$]+)\(.*\n +descriptor: (.*)"
    return [
        (owner, name, descriptor, modifiers.split())
        for owner, members in re.findall(types, listing, re.M)
        for modifiers, name, descriptor in re.findall(methods, members, re.M)
    ]


def descriptor_of(rust_type: str) -> str:
    if rust_type in TYPES:
        return TYPES[rust_type]
    if any(f"input_by_handle!({rust_type}," in source for source in RUST.values()):
        return "J"
    if wrapped := re.fullmatch(r"(Vec|Option)<(.+)>", rust_type):
        return (r"\[" if wrapped[1] == "Vec" else "") + descriptor_of(wrapped[2])
    sys.exit(f"Add the Rust type {rust_type} to TYPES in {__file__}")


def rust_natives() -> Iterator[tuple[str, str, str]]:
    """Each one's name, the pattern of its descriptor, and its declaration."""
    method = r"\b(plain|gated) fn (\w+)(?:\[\w+\])?\(([^)]*)\)\s*(?:->\s*([^{]+?))?\s*\{"
    for source in RUST.values():
        parts = re.split(r"natives! \{ (\w+);", source)
        for owner, block in zip(parts[1::2], parts[2::2], strict=True):
            for found in re.finditer(method, block):
                kind, name, parameters, result = found.groups()
                types = ["u64"] * (kind == "gated") + re.findall(r":\s*([^,\s]+)", parameters)
                arguments = "".join(map(descriptor_of, types))
                pattern = rf"\({arguments}\){descriptor_of(result or '()')}"
                yield f"{owner.replace('_', '.')}.{name}", pattern, " ".join(found[0].split()[:-1])


def check_natives(methods: list[Method]) -> Iterator[str]:
    declared: dict[str, str] = {}
    for owner, name, descriptor, modifiers in methods:
        if "native" in modifiers:
            if "static" not in modifiers or f"{owner}.{name}" in declared:
                yield f"{owner}.{name} must be static, and cannot be overloaded"
            declared[f"{owner}.{name}"] = descriptor
    defined = list(rust_natives())
    for name, pattern, declaration in defined:
        if name not in declared:
            yield f"{name} is defined in Rust, but not declared in Java"
        elif not re.fullmatch(pattern, declared[name]):
            yield f"{name} is {declared[name]} in Java, but `{declaration}` in Rust"
    for name in sorted(declared.keys() - {name for name, _, _ in defined}):
        yield f"{name} is declared in Java, but not defined in Rust"
    print(f"{len(declared)} native methods")


def check_callbacks(methods: list[Method]) -> Iterator[str]:
    known = {method[:3] for method in methods}
    for file, source in RUST.items():
        owners = CALLEES.get(file, [])
        for name, descriptor in re.findall(r'c"(\w+)",\s*c"(\([^"]*)"', source):
            if not any((owner, name, descriptor) in known for owner in owners):
                yield f"{file}.rs calls {name}{descriptor}, which is not in its CALLEES, {owners}"


def java_cases(file: str, selector: str) -> dict[str, str]:
    """The arms of a switch, by their labels."""
    source = (CORE / file).read_text()
    switch = re.search(rf"^( +)[^\n]*switch \({selector}\) \{{$(.*?)^\1\}}", source, re.M | re.S)
    if not switch:
        sys.exit(f"{file} has no switch on {selector}")
    parts = re.split(r"(?:case )?(\d+|default) ->", switch[2])
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def check_codes(
    what: str, codes: list[tuple[str, str]], cases: dict[str, str], meanings: dict[str, str]
) -> Iterator[str]:
    for name in sorted(meanings.keys() ^ {name for name, _ in codes}):
        yield f"the {what} {name} is in only one of Rust and this script's table"
    for name, code in codes:
        arm = " ".join(cases.get(code, cases.get("default", "")).split())
        if name in meanings and not re.search(rf"\b{meanings[name]}\b", arm):
            yield f"the {what} {name} is {code} in Rust, for which Java does `{arm}`"
    for code in sorted(cases.keys() - {code for _, code in codes} - {"default"}):
        yield f"Java handles the {what} {code}, which Rust never sends"


def main() -> None:
    methods = java_methods(sys.argv[1])
    events = re.findall(r"Event::(\w+).* => \(\[(\d+),", RUST["events"])
    arms = re.findall(r"^ +\((.*)\) => (\d+),$", RUST["bridge"], re.M)
    errors = [(name, code) for names, code in arms for name in re.findall(r"::(\w+)", names)]
    problems = [
        *check_natives(methods),
        *check_callbacks(methods),
        *check_codes("event", events, java_cases("Events.java", r"\(int\) fields\[0\]"), EVENTS),
        *check_codes("error", errors, java_cases("Errors.java", "code"), ERRORS),
    ]
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
