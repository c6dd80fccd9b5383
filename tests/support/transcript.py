"""Types a page's commands into one shell, and compares what they print with what the page shows."""

import contextlib
import os
import re
import signal
import subprocess
import time

SESSION_ID = r"\d{8}-\d{6}-[0-9a-f]{6}"
VARYING = "|".join(
    [
        r"\d{4}-\d\d-\d\d",  # a date
        r"\d\d:\d\d:\d\d(?:\.\d+)?",  # a time of day
        r"\b\d+(?:\.\d+)?s\b",  # a duration
        r'(?:(?<=#)|(?<=message )|(?<=id=")|(?<=ids=\["))\d+',  # a message's id
    ]
)
"""What differs from one run to the next."""
PIECE = re.compile(rf"(?m)^\.\.\.\n|\.\.\.|(?P<session>{SESSION_ID})|(?P<varying>{VARYING})|.")
PROMPT = re.compile(r"^\$ ((?:.*\\\n)*.*)\n", re.MULTILINE)
FINISHED = re.compile(r"\0(\d+)\0")
TIMEOUT = 90


def steps_of(transcript):
    """Each command after a `$`, with the output that is shown below it."""
    before, *parts = PROMPT.split(transcript)
    assert not before, "a transcript begins with a command"
    return zip(parts[::2], parts[1::2], strict=True)


class Shell:
    """One bash, which keeps its folder, variables and background jobs from command to command.

    `stand_ins` maps a text on the page, such as a port, to the text that this test uses instead.
    Each session id on the page joins them when a command first prints the real id in its place.
    """

    def __init__(self, folder, env, stand_ins):
        self._stand_ins = dict(stand_ins)
        self._output = folder.parent / "output"
        self._position = 0
        with self._output.open("ab") as output:
            self._bash = subprocess.Popen(
                ["bash", "-o", "pipefail"],
                cwd=folder,
                env=env,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                encoding="utf-8",
                start_new_session=True,
            )

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._bash.pid, signal.SIGKILL)
        self._bash.communicate()

    def save(self, path, text):
        self.run(f"mkdir -p \"$(dirname '{path}')\" && cat > '{path}' <<'SAVED'\n{text}SAVED")

    def run(self, command, shown=""):
        """The command must succeed and print `shown`. One that ends in `&` may print it later."""
        typed = self._with_stand_ins(command)
        self._bash.stdin.write(f"{{ {typed}\n}} </dev/null; printf '\\0%d\\0' $?\n")
        self._bash.stdin.flush()
        pattern, new_ids = self._pattern(shown)
        deadline = time.monotonic() + TIMEOUT
        while True:
            new = self._output.read_bytes()[self._position :]
            text = new.decode(errors="replace")
            finished, printed = FINISHED.search(text), FINISHED.sub("", text)
            match = pattern.fullmatch(_tidy(printed))
            if (finished and (match or not command.endswith("&"))) or time.monotonic() > deadline:
                break
            time.sleep(0.02)
        self._position += len(new)
        assert finished and finished[1] == "0", f"This failed:\n$ {command}\n{printed}"
        assert match, f"The page shows:\n$ {command}\n{shown}\nThe command printed:\n{printed}"
        self._stand_ins.update(zip(new_ids, match.groups(), strict=True))

    def _with_stand_ins(self, text):
        shown = "|".join(map(re.escape, self._stand_ins))
        return re.sub(rf"(?<!\w)(?:{shown})\b", lambda match: self._stand_ins[match[0]], text)

    def _pattern(self, shown):
        """What matches this output, and the session ids for which it has a group."""
        new_ids = []

        def pattern_for(match):
            text = match[0]
            if text.startswith("..."):
                return r"(?:.*\n)*?" if text.endswith("\n") else ".*"
            if match["session"] and text not in self._stand_ins.values():
                if text in new_ids:
                    return f"(?:\\{new_ids.index(text) + 1})"
                new_ids.append(text)
                return f"({SESSION_ID})"
            return f"(?:{VARYING})" if match["varying"] else re.escape(text)

        return re.compile(PIECE.sub(pattern_for, _tidy(self._with_stand_ins(shown)))), new_ids


def _tidy(text):
    """Without blank lines or the width of columns, which depends on what is in them."""
    return "".join(" ".join(line.split()) + "\n" for line in text.splitlines() if line.strip())
