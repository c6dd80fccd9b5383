"""The part of ripgrep that Glob and Grep use, for a sandbox that lacks it.

It runs in the sandbox, on any Python from 3.9, so it imports the standard library alone.
"""

from __future__ import annotations

import argparse
import codecs
import contextlib
import json
import os
import re
import sys
import warnings
from collections.abc import Iterator

TYPES = {
    "c": "c,h",
    "cpp": "cpp,hpp,cc,hh,cxx,hxx,h",
    "cs": "cs",
    "css": "css,scss",
    "go": "go",
    "html": "html,htm,ejs",
    "java": "java,jsp,jspx,properties",
    "js": "js,jsx,cjs,mjs,vue",
    "json": "json",
    "md": "md,markdown,mdx",
    "php": "php",
    "py": "py,pyi",
    "ruby": "rb,gemspec",
    "rust": "rs",
    "sh": "sh,bash,zsh",
    "sql": "sql,psql",
    "toml": "toml",
    "ts": "ts,tsx,cts,mts",
    "txt": "txt",
    "yaml": "yaml,yml",
}
GLOB_TOKEN = re.compile(r"(?<![^/])\*\*(?:/|$)|\*+|\\.|\[[!^]?.[^]]*]|.", re.DOTALL)
WILDCARDS = {"**/": "(?:.*/)?", "?": "[^/]", "{": "(?:", "}": ")"}


class Rule:
    """A line of a `.gitignore` in `folder`, which is also the form of a glob."""

    def __init__(self, line: str, folder: str = "./") -> None:
        self.negated, self.folders_only = line.startswith("!"), line.endswith("/")
        line = line.removeprefix("!").removesuffix("/")
        line = line.removeprefix("/") if "/" in line else f"**/{line}"
        regex, braces = re.escape(folder), 0
        for found in GLOB_TOKEN.finditer(line):
            token = found[0]
            braces += (token == "{") - (token == "}")
            if token in WILDCARDS:
                regex += WILDCARDS[token]
            elif token[0] == "*":
                regex += ".*" if token == "**" and line[found.start() - 1] == "/" else "[^/]*"
            elif token[0] == "[" and len(token) > 1:
                regex += re.sub(r"^\[!", "[^", token)
            else:
                regex += "|" if token == "," and braces else re.escape(token[-1])
        self.regex = re.compile(regex, re.DOTALL)

    def matches(self, path: str, is_folder: bool) -> bool:
        return (is_folder or not self.folders_only) and bool(self.regex.fullmatch(path))


def read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError:
        return ""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", "replace").replace("\r\n", "\n")


def walk(folder: str, ignores: list[Rule], globs: list[Rule], kind: Rule | None) -> Iterator[str]:
    """The last rule that matches decides, and globs take priority over `.gitignore` files."""
    ignores = ignores.copy()
    if os.path.isfile(f"{folder}.gitignore"):
        for line in read(f"{folder}.gitignore").split("\n"):
            if line.strip() and not line.startswith("#"):
                with contextlib.suppress(re.error):
                    ignores.append(Rule(line if line.endswith("\\ ") else line.rstrip(), folder))
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: os.fsencode(entry.name))
    except OSError:
        return
    for entry in entries:
        path, is_folder = entry.path, entry.is_dir(follow_symlinks=False)
        if glob := last_match(globs, path, is_folder):
            wanted = not glob.negated
        else:
            ignore = last_match(ignores, path, is_folder)
            wanted = not ignore or ignore.negated
            if not is_folder:
                wanted &= all(each.negated for each in globs)
                wanted &= not kind or kind.matches(path, is_folder)
        if wanted and is_folder:
            yield from walk(f"{path}/", ignores, globs, kind)
        elif wanted and entry.is_file(follow_symlinks=False):
            yield path


def last_match(rules: list[Rule], path: str, is_folder: bool) -> Rule | None:
    return next((rule for rule in reversed(rules) if rule.matches(path, is_folder)), None)


def spans(regex: re.Pattern[str], text: str, lines: list[str], multiline: bool) -> list[range]:
    """The lines of each match, counted from 0. Matches that share a line are joined."""
    if not multiline:
        return [range(n, n + 1) for n, line in enumerate(lines) if regex.search(line)]
    found: list[range] = []
    first = counted = 0
    for match in regex.finditer(text):
        first, counted = first + text.count("\n", counted, match.start()), match.start()
        span = range(first, first + 1 + match[0].removesuffix("\n").count("\n"))
        if found and first < found[-1].stop:
            found[-1] = range(found[-1].start, span.stop)
        elif first < len(lines):
            found.append(span)
    return found


def report(path: str, lines: list[str], found: list[range], args: argparse.Namespace) -> str:
    if not args.json:
        return f"{path}\0{len(found)}\n" if args.count else f"{path}\0"
    events: list[dict[str, object]] = []
    for span in found:
        around = range(max(0, span.start - args.B), span.stop + args.A)
        for kind, part in (("context", around), ("match", span)):
            text = "\n".join(lines[part.start : part.stop]) + "\n"
            data = {"lines": {"text": text}, "line_number": part.start + 1}
            events.append({"type": kind, "data": data})
    name = os.fsencode(path).decode(errors="replace")
    events.append({"type": "end", "data": {"path": {"text": name}}})
    return "".join(json.dumps(event) + "\n" for event in events)


def modified(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


def search(args: argparse.Namespace) -> Iterator[str]:
    if args.type and args.type not in TYPES:
        raise ValueError(f"unrecognized file type: {args.type}. Use `glob` instead.")
    kind = Rule(f"*.{{{TYPES[args.type]}}}") if args.type else None
    in_folder = args.target.endswith("/")
    paths = walk(args.target, [], [*map(Rule, args.glob)], kind) if in_folder else [args.target]
    if args.files:
        yield from (f"{path}\0" for path in sorted(paths, key=modified, reverse=True))
        return
    flags = re.IGNORECASE * args.ignore_case | (re.MULTILINE | re.DOTALL) * args.multiline
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # Python would read [[:alpha:]] as something else.
            regex = re.compile(args.regexp, flags)
    except (re.error, Warning) as error:
        raise ValueError(f"regex parse error: {error}. Use Python's syntax here.") from None
    for path in paths:
        if (text := read(path)) and not (in_folder and "\0" in text):
            lines = text.removesuffix("\n").split("\n")
            if found := spans(regex, text, lines, args.multiline):
                yield report(path, lines, found, args)


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for switch in ("--files", "--count", "--json", "--ignore-case", "--multiline"):
        parser.add_argument(switch, action="store_true")
    parser.add_argument("-A", type=int)
    parser.add_argument("-B", type=int)
    parser.add_argument("--glob", action="append")
    parser.add_argument("--type")
    parser.add_argument("target")
    args, _ = parser.parse_known_args()  # The other flags ask for what is done anyway.
    # Read by hand, since argparse before 3.13 drops a value of "--".
    args.regexp = next((a[9:] for a in sys.argv if a.startswith("--regexp=")), "")
    try:
        for piece in search(args):
            sys.stdout.buffer.write(piece.encode(errors="surrogateescape"))
    except (ValueError, re.error) as error:
        print(error, file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
