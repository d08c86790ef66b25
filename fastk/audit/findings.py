"""The findings of an audit, and their messages."""

from collections.abc import Mapping
from dataclasses import dataclass, field

MESSAGES = {
    "unreadable": "A file cannot be read, and is left out of the other checks.",
    "shared_subject": "A subject is in two {noun}, so a model can pass by recognising the person. "
    "Keep each person in one of them, and give different people different names.",
    "shared_clip": "A clip is in two {noun}, and its frames are nearly copies. Keep it in one.",
    "mixed_clip": "A clip has both live and spoof frames. Fix the labels, or rename the clips.",
    "one_class": "Only one class comes from here, so the camera or the split reveals the label.",
    "no_face": "Many files show no face. The metrics then measure the detector: a rejected spoof "
    "lowers APCER, and a rejected live file raises BPCER.",
    "one_class_subject": "A subject has only one class, so the face alone reveals the label.",
}


@dataclass(frozen=True)
class Finding:
    """The result of one failed check, with all its cases."""

    check: str
    level: str  # a "warning" can make a metric misleading; a "note" is informational
    message: str
    cases: list[str]  # the files, subjects, clips or domains, strongest evidence first
    pairs: list[tuple[str, str]] = field(default_factory=list)  # if cases are pairs: full paths


def build_findings(
    cases_by_check: Mapping[str, list[str]], group_noun: str = "", level: str = "warning"
) -> list[Finding]:
    """Returns a finding for each check of MESSAGES that has cases.

    `group_noun`, "splits" or "domains", is substituted into the message.
    """
    return [
        Finding(check, level, MESSAGES[check].format(noun=group_noun), cases)
        for check, cases in cases_by_check.items()
        if cases
    ]
