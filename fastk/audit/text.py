"""Formats an audit's report for the terminal."""

import textwrap

from fastk.audit.findings import Finding
from fastk.audit.report import GROUP_NOUNS, AuditReport, GroupCounts
from fastk.audit.shortcuts import (
    FEATURES,
    MIN_FLAGGED_AUC,
    MIN_FLAGGED_PRESENCE_AUC,
    PRESENCE_FEATURES,
)
from fastk.errors import format_list
from fastk.evaluation.summary import format_text_table

MAX_LISTED_CASES = {"warning": 8, "note": 3}  # by the level of the finding
WRAPPER = textwrap.TextWrapper(100, break_long_words=False, break_on_hyphens=False)


def _format_table(rows: list[dict[str, str]], label_count: int) -> str:
    """Omits empty columns. The first `label_count` columns are text, and the rest are numbers."""
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    label_columns = [column for column in list(rows[0])[:label_count] if column in columns]
    cells = [[row[column] for column in columns] for row in rows]
    return format_text_table(cells, columns, len(label_columns))


def _format_count_row(count: GroupCounts) -> dict[str, str]:
    file_counts = sorted(sum(files.values()) for files in count.subjects.values())
    return {
        "Split": "" if count.side == count.domain else count.side,
        "Domain": count.domain,
        "Live": str(count.live),
        "Spoof": str(count.spoof),
        "Subjects": str(len(file_counts) or ""),
        "Files each": "-".join(map(str, dict.fromkeys(file_counts[:1] + file_counts[-1:]))),
        **{
            f"No face: {name}": "" if rate is None else f"{rate:.1%}"
            for name, rate in count.no_face.items()
        },
    }


def _format_shortcut_table(report: AuditReport) -> str:
    rows: dict[str | None, dict[str, str]] = {}
    for shortcut in report.shortcuts:
        row = rows.setdefault(shortcut.domain, dict.fromkeys(FEATURES, ""))
        marker = "* " if shortcut.flagged else ""
        row[shortcut.feature] = f"{marker}{100 * shortcut.auc:.1f}"
    labeled_rows = [
        {"Domain": "(all)" if domain is None else domain}
        | {feature.replace("_", " ").capitalize(): cell for feature, cell in row.items()}
        for domain, row in rows.items()
    ]
    legend = (
        f"50 is chance; * marks {100 * MIN_FLAGGED_AUC:.0f} or more, "
        "with enough files to rule out luck"
    )
    if any(shortcut.feature in PRESENCE_FEATURES for shortcut in report.shortcuts):
        legend += f".\nFor having a modality, it marks {100 * MIN_FLAGGED_PRESENCE_AUC:.0f} or more"
    return f"AUC of one property alone. {legend}.\n{_format_table(labeled_rows, 1)}"


def _format_finding(finding: Finding) -> str:
    message = WRAPPER.fill(f"{finding.level.upper()}: {finding.message}")
    return message + format_list(finding.cases, MAX_LISTED_CASES[finding.level])


def format_audit(report: AuditReport) -> str:
    """Formats the counts, the shortcuts and the findings as text."""
    blocks = []
    if report.counts:
        blocks.append(
            _format_table([_format_count_row(count) for count in report.counts], label_count=2)
        )
    if report.shortcuts:
        blocks.append(_format_shortcut_table(report))
    blocks += map(_format_finding, report.findings)
    warning_count = sum(finding.level == "warning" for finding in report.findings)
    noun = "warning" if warning_count == 1 else "warnings"
    summary = f"{warning_count or 'No'} {noun}."
    if report.compared:
        summary += f" Leaks were looked for between {GROUP_NOUNS[report.compared]}."
    else:
        summary += " With one split and one domain, there was no leak to look for."
    if any(len(finding.cases) > MAX_LISTED_CASES[finding.level] for finding in report.findings):
        summary += " --json lists every case."
    return "\n\n".join([*blocks, summary])
