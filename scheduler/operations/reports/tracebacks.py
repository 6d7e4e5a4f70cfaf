"""A run's stored error, as a person wants to read it."""

import re

# A frame is its "File" line and the lines that are indented further. In a group, they all stand behind a bar.
_OUR_FRAME = re.compile(
    r'^([ |]+)File "[^"\n]*[\\/]scheduler[\\/](?:(?:execution|integrations)[\\/][^"\n]+|isolated_run\.py)", line .*\n'
    r"(?:\1 .*\n)*",
    re.MULTILINE,
)


def without_our_frames(error: object) -> str:
    """Leaves out the frames through which hookcron called the callback."""
    return _OUR_FRAME.sub("", str(error))


def exception_message(error: object) -> str:
    """The last exception with all of its message, on one line. For a group, those of the exceptions inside it."""
    text = str(error)
    if members := _inside_group(text):
        return " | ".join(members)
    frames = list(re.finditer(r"^Traceback \(most.*\n(?: .*\n)*", text, re.MULTILINE))
    return " ".join(text[frames[-1].end() if frames else 0 :].split())


def _inside_group(error: str) -> list[str]:
    """Each member of a group follows a numbered rule, and stands behind a bar."""
    if not re.search(r"^ +\+-+\s*\Z", error, re.MULTILINE):
        return []  # The last exception is not a group.
    last_group = re.split(r"^  \+-\+-+ 1 -+$", error, flags=re.MULTILINE)[-1]
    members = re.split(r"^ +(?:\+-)?\+-+ \d+ -+$", last_group, flags=re.MULTILINE)
    texts = ("\n".join(re.findall(r"^ +\| (.*)$", member, re.MULTILINE)) for member in members)
    leaves = (text for text in texts if text and not re.search(r"\(\d+ sub-exceptions?\)$", text, re.MULTILINE))
    return list(dict.fromkeys(map(exception_message, leaves)))
